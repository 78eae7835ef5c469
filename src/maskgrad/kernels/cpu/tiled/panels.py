"""Moves patches of images between torch's layouts and a panel, the kernels' own.

A panel holds one patch in each lane of a vector register. The patches have one shape, and come from
different samples or different parts of one image. A *site* is one position in that shape, and so
one vector for each channel. What a connection reads is then a run of whole vectors, at a fixed
offset from the outputs that it serves.
"""

from typing import NamedTuple

from maskgrad.kernels.cpu.jit import (
    Indices,
    Pointer,
    advance,
    broadcast,
    helper,
    inlined,
    store,
    transpose_run,
)

# In channels-last, the channels that move together: enough for hardware prefetching.
CHANNEL_RUN = 128


class Patches(NamedTuple):
    """How the images are cut. Sizes count points of a grid, on which the walk has a stride of 1."""

    samples: int
    each: int  # Patches in one sample.
    is_by_sample: int  # Whether a panel takes neighbours in one sample, or one from each.
    across: int
    height: int
    width: int


class Sites(NamedTuple):
    """Where the pixels around a patch lie in a panel. Nothing here depends on the images' size."""

    step_y: int  # Pixels from one point of the grid to the next.
    step_x: int
    length: int
    y: Indices  # Relative to the patch's corner, and in the order of the tensor's memory.
    x: Indices
    places: Indices  # In a channel of the panel.
    pitch: int  # Floats from one channel of the panel to the next.
    channel_places: Indices  # The first multiples of the pitch.


class Side(NamedTuple):
    """A contiguous or channels-last tensor, and its sites."""

    channels: int
    height: int
    width: int
    is_planar: int  # Whether neighbours in memory are pixels, rather than channels.
    sites: Sites


def count_located(sites: int, lanes: int) -> int:
    """How many integers `locate` writes."""
    return sites * (lanes + 1)


@helper
def locate(patches: Patches, side: Side, panel: int, pixels: Pointer[int], lanes: int) -> None:
    """Write each site's offset in the tensor for each lane, or -1 where it has no pixel.

    After those comes, for each site, how many sites from it on can move together: they are
    neighbours in memory in every lane. The number is negative for sites without any pixel.
    """
    sites = side.sites
    runs = advance(pixels, sites.length * lanes)
    pixel_step = 1 if side.is_planar else side.channels
    for lane in range(lanes):
        patch = panel * lanes + lane
        if patches.is_by_sample:
            sample, place = patch // patches.each, patch % patches.each
        else:
            place, sample = patch // patches.samples, patch % patches.samples
        top = place // patches.across * patches.height * sites.step_y
        left = place % patches.across * patches.width * sites.step_x
        start = sample * side.channels * side.height * side.width
        height = side.height if patch < patches.samples * patches.each else 0
        for site in range(sites.length):
            y, x = top + sites.y[site], left + sites.x[site]
            exists = (y >= 0) & (y < height) & (x >= 0) & (x < side.width)
            pixels[site * lanes + lane] = (
                start + (y * side.width + x) * pixel_step if exists else -1
            )
    run = 0
    for site in range(sites.length - 1, -1, -1):
        following = min(site + 1, sites.length - 1)
        is_empty, continues = True, side.is_planar != 0
        for lane in range(lanes):
            pixel = pixels[site * lanes + lane]
            is_empty &= pixel < 0
            continues &= pixels[following * lanes + lane] == pixel + (pixel >= 0)
        length = abs(run) + 1 if continues else 1
        run = runs[site] = -length if is_empty else length


@helper
def move(
    side: Side,
    tensor: Pointer[float],
    span: tuple[int, int],
    pixels: Pointer[int],
    panel: Pointer[float],
    spare: Pointer[float],
    lanes: int,
    is_packing: int,
) -> None:
    """Copy a `span` of channels, the first and their number, into a located panel or out of it.

    Sites without a pixel are filled from a vector of zeros in `spare`, and emptied into the next.
    """
    (first, channels), sites = span, side.sites
    runs = advance(pixels, sites.length * lanes)
    spare = advance(spare, 0 if is_packing else lanes)
    channel_step = side.height * side.width if side.is_planar else 1
    # Prefetch a later channel or the next pixel, a jump that the hardware cannot predict.
    ahead = 2 * channel_step if side.is_planar else side.channels
    for channel in range(0, channels, 1 if side.is_planar else CHANNEL_RUN):
        source = advance(tensor, (first + channel) * channel_step)
        site = 0
        while site < sites.length:
            run = runs[site]
            target = advance(panel, channel * sites.pitch)
            if side.is_planar:
                count, places = abs(run), advance(sites.places, site)
            else:
                count, places = min(channels - channel, CHANNEL_RUN), sites.channel_places
                target = advance(target, sites.places[site])
            if run > 0:
                lines = advance(pixels, site * lanes)
                _move_run(source, lines, ahead, spare, target, places, count, lanes, is_packing)
            elif is_packing:
                for index in range(count):
                    store(target, places[index], broadcast(0.0, lanes))
            site += abs(run)


@inlined
def _move_run(
    tensor: Pointer[float],
    pixels: Pointer[int],
    ahead: int,
    spare: Pointer[float],
    panel: Pointer[float],
    places: Pointer[int],
    count: int,
    lanes: int,
    is_packing: int,
) -> None:
    # A run's last square overlaps the one before, so that nothing beyond the run is touched.
    if count >= lanes:
        for start in range(0, count, lanes):
            at = min(start, count - lanes)
            source, targets = advance(tensor, at), advance(places, at)
            transpose_run(source, pixels, ahead, spare, panel, targets, lanes, lanes, is_packing)
    elif count >= 4:
        for start in range(0, count, 4):
            at = min(start, count - 4)
            source, targets = advance(tensor, at), advance(places, at)
            transpose_run(source, pixels, ahead, spare, panel, targets, 4, lanes, is_packing)
    else:
        for at in range(count):
            source, targets = advance(tensor, at), advance(places, at)
            transpose_run(source, pixels, ahead, spare, panel, targets, 1, lanes, is_packing)
