"""A Pillow backend for the processor that cuts a large image into tiles and a thumbnail, for a NaFlex tower.

transformers has that one only for torchvision, which the lean install lacks. A NaFlex tower takes a fixed number of
patches, of which the first lie in a grid of any shape and the rest are padding.
"""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from transformers.image_processing_backends import PilBackend
from transformers.image_processing_base import BatchFeature
from transformers.image_utils import SizeDict
from transformers.processing_utils import ImagesKwargs

Size = tuple[int, int]  # height and width


class NaflexKwargs(ImagesKwargs, total=False):  # type: ignore[misc, call-arg]
    downsample_factor: int
    do_image_splitting: bool
    min_tiles: int
    max_tiles: int
    use_thumbnail: bool
    min_image_tokens: int
    max_image_tokens: int
    encoder_patch_size: int
    tile_size: int
    max_pixels_tolerance: float
    return_row_col_info: bool


class NaflexImageProcessorPil(PilBackend):  # type: ignore[misc]
    """Its settings, their defaults and its results are the stock processor's."""

    valid_kwargs = NaflexKwargs
    encoder_patch_size, downsample_factor, min_image_tokens, max_image_tokens = 16, 2, 64, 256
    do_image_splitting, use_thumbnail, max_pixels_tolerance = True, True, 2.0
    tile_size, min_tiles, max_tiles = 512, 2, 10
    do_rescale, do_normalize, image_mean, image_std = True, True, 0.5, 0.5
    resample, rescale_factor, return_row_col_info = Image.Resampling.BILINEAR, 1 / 255, False
    size = SizeDict(height=512, width=512)  # a checkpoint's do_resize asks for one, and nothing reads it

    def _preprocess(self, images: list[NDArray[Any]], *_: Any, **settings: Any) -> BatchFeature:
        how, tiles = SimpleNamespace(**settings), []
        layouts = [(_grid(image.shape[1:], how), _whole_size(image.shape[1:], how)) for image in images]
        for image, ((rows, columns), whole) in zip(images, layouts, strict=True):
            if rows * columns > 1:
                large = self._scaled(image, (rows * how.tile_size, columns * how.tile_size), how)
                tiles += [tile for line in np.split(large, rows, 1) for tile in np.split(line, columns, 2)]
            if rows * columns == 1 or how.use_thumbnail:
                tiles.append(self._scaled(image, whole, how))
        side = how.encoder_patch_size
        most = max(
            how.max_image_tokens * how.downsample_factor**2, how.do_image_splitting * (how.tile_size // side) ** 2
        )
        shapes, pixels = (
            np.array([tile.shape[1:] for tile in tiles]) // side,
            np.zeros((len(tiles), most, 3 * side**2), "f"),
        )
        for padded, tile, (rows, columns) in zip(pixels, tiles, shapes, strict=True):
            patches = tile.reshape(3, rows, side, columns, side).transpose(1, 3, 2, 4, 0)
            padded[: rows * columns] = patches.reshape(rows * columns, -1)
        real = (np.arange(most) < shapes.prod(1)[:, None]).astype(np.int32)
        results = {"pixel_values": pixels, "pixel_attention_mask": real, "spatial_shapes": shapes}
        if how.return_row_col_info:
            grids, sizes = map(np.array, zip(*layouts, strict=True))
            results |= {"image_rows": grids[:, 0], "image_cols": grids[:, 1], "image_sizes": sizes}
        return BatchFeature(results, tensor_type=how.return_tensors)

    def _scaled(self, image: NDArray[Any], size: Size, how: SimpleNamespace) -> NDArray[Any]:
        image = self.resize(image, SizeDict(height=size[0], width=size[1]), how.resample)
        image = self.rescale(image, how.rescale_factor) if how.do_rescale else image
        return np.asarray(self.normalize(image, how.image_mean, how.image_std) if how.do_normalize else image)


def _whole_size(size: Size, how: SimpleNamespace) -> Size:
    """Of an image that is not cut, or of its thumbnail: whole tokens, as many as the bounds allow."""
    side, area = how.encoder_patch_size * how.downsample_factor, math.prod(size)
    counts = [max(1, round(length / side)) for length in size]
    if math.prod(counts) > how.max_image_tokens:
        shrink = math.sqrt(area / (how.max_image_tokens * side**2))
        counts = [max(1, math.floor(length / shrink / side)) for length in size]
    elif math.prod(counts) < how.min_image_tokens:
        growth = math.sqrt(how.min_image_tokens * side**2 / area)
        counts = [math.ceil(length * growth / side) for length in size]
    return counts[0] * side, counts[1] * side


def _grid(size: Size, how: SimpleNamespace) -> Size:
    """The rows and columns of tiles nearest to the image's shape. Among equals, the most that it half fills."""
    side = how.encoder_patch_size * how.downsample_factor
    rounded = math.prod(max(how.encoder_patch_size, round(length / side) * side) for length in size)
    if not how.do_image_splitting or rounded <= how.max_image_tokens * side**2 * how.max_pixels_tolerance:
        return 1, 1
    grids = [
        (n, count // n)
        for count in range(how.min_tiles, how.max_tiles + 1)
        for n in range(1, count + 1)
        if not count % n
    ]
    errors = [abs(size[1] / size[0] - columns / rows) for rows, columns in grids]
    nearest = [grid for grid, error in zip(grids, errors, strict=True) if error == min(errors)]
    return [nearest[0], *(grid for grid in nearest if 2 * math.prod(size) > math.prod(grid) * how.tile_size**2)][-1]
