def listed(source):
    """The edges of connections or a layer as tuples, in their order."""
    return list(zip(*(column.tolist() for column in source.edges().values()), strict=True))
