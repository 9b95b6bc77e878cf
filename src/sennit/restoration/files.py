"""`denoise_files` and `inpaint_file`: from picture files to others like them, a few planes at a time."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from sennit.core.module import Module
from sennit.core.types import ArrayInput
from sennit.data.errors import DataError
from sennit.data.folders import data_files, is_among
from sennit.data.formats import format_of, split_member
from sennit.data.pictures.loading import load_array, load_picture, map_array
from sennit.data.pictures.saving import WRITABLE, require_format_for, save_picture
from sennit.data.pictures.stacks import Pages, PictureFile, Stack
from sennit.data.pictures.tiff_writing import immovable_tags
from sennit.data.stored import listing
from sennit.files.locks import claimed_file
from sennit.files.writing import PathLike
from sennit.restoration.denoising import denoise_planes
from sennit.restoration.inpainting import inpaint_plane
from sennit.restoration.masks import Mask
from sennit.restoration.pictures import default_axes
from sennit.restoration.tiles import Advance, progress
from sennit.unsup.fit.runs import files_of_run

_LOG = logging.getLogger("sennit")
# A mask that asks for more than this share of the pixels is probably the wrong way round.
_SUSPICIOUS_SHARE = 0.7


def denoise_files(
    paths: PathLike | Iterable[PathLike],
    out: PathLike,
    sigma: float | None = None,
    *,
    model: Module | ArrayInput | None = None,
    axes: str | None = None,
    overwrite: bool = False,
    progress_bar: bool | None = None,
) -> list[Path]:
    """`denoise` picture files and stacks, keeping their axes, type, alpha and metadata.

    Args:
        paths: Image files, `.npy` files, or folders of them.
        out: A file, whose extension picks the format, or a folder, in which the results keep their names.
        sigma: The deviation of white noise, in the stored values' units. By default each file's noise is estimated.
        model: Atoms for square patches, as for `denoise`.
        axes: A letter for each axis of a `.npy` file, such as `"ZCYX"`. Other files name their own.
        overwrite: Whether a result may replace an input.
        progress_bar: By default there is one if standard error is a terminal.

    Returns:
        The files that were written.

    Raises:
        DataError: If a file cannot be used. The others are done first.

    Example:
        >>> import numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/noisy.npy", np.random.default_rng(0).normal(size=(2, 32, 32)))
        ...     [clean] = denoise_files(f"{folder}/noisy.npy", f"{folder}/clean.tif")
        >>> clean.name
        'clean.tif'
    """
    if sigma is not None and not (np.ndim(sigma) == 0 and 0 <= sigma < np.inf):
        raise ValueError(f"sigma must be one number that is zero or positive, got {sigma}.")
    out = Path(out)

    def skipped(folder: Path) -> list[str]:
        """A run's pictures, and the results of an earlier call."""
        return [*files_of_run(folder), *([out.name] if out.is_dir() and folder.samefile(out.parent) else [])]

    files = data_files([paths] if isinstance(paths, str | os.PathLike) else paths, skip=skipped)
    targets = _targets(out, files, overwrite=overwrite)
    refusals = {}
    with progress("Denoising", show=progress_bar) as advance:
        for file, target in zip(files, targets):
            try:
                _denoise_file(file, target, sigma, model, axes, _part(advance, 1 / len(files)))
            except DataError as error:
                if len(files) == 1:
                    raise
                refusals[file] = str(error)
    if not refusals:
        return targets
    written = f"{len(files) - len(refusals)} of {len(files)} files were written."
    if len(refusals) == 1:
        raise DataError(f"{written} {''.join(refusals.values())}")
    for refusal in refusals.values():
        _LOG.warning(refusal)
    raise DataError(f"{written} These were refused: {listing(map(str, refusals))}.")


def inpaint_file(
    path: PathLike,
    out: PathLike,
    mask: PathLike | None = None,
    *,
    invert: bool = False,
    axes: str | None = None,
    overwrite: bool = False,
    progress_bar: bool | None = None,
) -> Path:
    """`inpaint` a picture file or a stack, keeping its axes, type, alpha, metadata and known pixels.

    Args:
        path: An image file or a `.npy` file. Its NaN and its no-data pixels are filled, with or without a mask.
        out: A file, whose extension picks the format, or a folder for it.
        mask: A picture of the same size, white where pixels are to be filled and else black, or a `.npy` file that is
            non-zero there. For a stack it has one page for all the planes, one for each, or one for each page.
        invert: Fill where the mask is black.
        axes: A letter for each axis of a `.npy` file, such as `"ZCYX"`. Other files name their own.
        overwrite: Whether the result may replace an input.
        progress_bar: By default there is one if standard error is a terminal.

    Returns:
        The file that was written.

    Example:
        >>> import numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/holes.npy", np.where(np.eye(16), np.nan, 3.0))
        ...     np.load(inpaint_file(f"{folder}/holes.npy", f"{folder}/whole.npy"))[0, 0].item()
        3.0
    """
    inputs = [Path(file) for file in (path, mask) if file is not None]
    for file in inputs:
        if file.is_dir():
            raise ValueError(f"{file} is a folder, and inpaint takes one picture and one mask.")
    if invert and mask is None:
        raise ValueError("`invert=True` swaps the meaning of a mask, but there is no `mask=`.")
    file, *masks = data_files(inputs)
    [target] = _targets(Path(out), [file], overwrite=overwrite, also_read=masks)
    for other in masks:
        _require_picture(other)
    filled_shares = []

    def pages(source: PictureFile, advance: Advance) -> Pages:
        marks = [Mask(masks[0], stack, invert) if masks else None for stack in source.stacks]
        step = _part(advance, 1 / sum(map(len, source.stacks)))
        for stack, marked in zip(source.stacks, marks):
            yield from stack.pages(planes(_Restorable(stack), marked, step))

    def planes(stack: _Restorable, marked: Mask | None, advance: Advance) -> Iterator[np.ndarray]:
        for index in range(len(stack)):
            plane = stack[index]
            known = np.ones((*plane.shape[:2], 1), bool) if marked is None else ~marked[index]
            known = known[..., stack.order] if known.shape[2] > 1 else known
            if plane.dtype.kind == "f":
                known = known & ~np.isnan(plane)
            filled_shares.append(1 - known[..., : plane.shape[2] - stack.has_alpha].mean())
            yield stack.stored(index, inpaint_plane(plane, known, alpha=stack.has_alpha, advance=advance))

    with _rewriting(file, target, axes) as source, progress("Inpainting", show=progress_bar) as advance:
        if not masks and not any(_Restorable(stack).has_holes() for stack in source.stacks):
            raise DataError(f"{file} has no NaN or no-data pixels to fill. Mark some with `mask=`.")
        save_picture(target, source, pages(source, advance))
    share = float(np.mean(filled_shares))
    shown = "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"
    _LOG.info(f"Wrote {target}, with {shown} of the pixels filled.")
    if masks and share > _SUSPICIOUS_SHARE:
        _LOG.warning("most of the picture was filled. If the mask is the other way round, `invert=True` swaps it.")
    return target


def _denoise_file(
    file: Path, target: Path, sigma: float | None, model: Module | ArrayInput | None, axes: str | None, advance: Advance
) -> None:
    deviations = []

    def pages(stacks: Sequence[Stack]) -> Pages:
        for stack in stacks:
            planes, part = _Restorable(stack), _part(advance, len(stack) / sum(map(len, stacks)))
            result = denoise_planes(planes, sigma, shape=stack.shape, alpha=planes.has_alpha, model=model, advance=part)
            deviations.append(result.deviation)
            yield from stack.pages(map(planes.stored, range(len(stack)), result.planes))

    with _rewriting(file, target, axes) as source:
        save_picture(target, source, pages(source.stacks))
    _LOG.info(f"Wrote {target}, with noise of deviation {np.mean(deviations):.4g} removed.")


def _part(advance: Advance, size: float) -> Advance:
    return lambda share: advance(share * size)


@dataclasses.dataclass(frozen=True)
class _Restorable:
    """A stack's planes as the algorithms take them: one straight alpha, last, and NaN for no data."""

    stack: Stack

    @property
    def has_alpha(self) -> bool:
        return bool(self.stack.alphas)

    @property
    def order(self) -> list[int]:
        alphas = self.stack.alphas
        return [channel for channel in range(self.stack.channels) if channel not in alphas] + alphas[:1]

    @property
    def _is_as_stored(self) -> bool:
        encoding = self.stack.encoding
        return self.order == [*range(self.stack.channels)] and not encoding.premultiplied and encoding.no_data is None

    def __len__(self) -> int:
        return len(self.stack)

    def __getitem__(self, index: int) -> np.ndarray:
        if self._is_as_stored:
            return self.stack[index]
        stored = self.stack[index][..., self.order]
        plane = stored.astype(np.promote_types(stored.dtype, np.float32))
        colors = plane[..., : -1 if self.has_alpha else None]
        np.copyto(colors, np.nan, where=self.stack.encoding.holes(stored[..., : colors.shape[2]]))
        if self.stack.encoding.premultiplied:
            np.divide(colors, self._opacity(plane), out=colors, where=plane[..., -1:] > 0)
        return plane

    def stored(self, index: int, restored: np.ndarray) -> np.ndarray:
        """A restored plane in the file's own form."""
        if self._is_as_stored:
            return restored
        plane = self.stack[index].copy()
        for channel, place in enumerate(self.order[: -1 if self.has_alpha else None]):
            values = restored[..., channel]
            if self.stack.encoding.premultiplied:
                values = values * self._opacity(restored)[..., 0]
            if plane.dtype.kind != "f":
                values = np.rint(values).clip(np.iinfo(plane.dtype).min, np.iinfo(plane.dtype).max)
            np.copyto(plane[..., place], values, casting="unsafe", where=~np.isnan(values))
        return plane

    def has_holes(self) -> bool:
        return any(np.isnan(self[index]).any() for index in range(len(self)))

    def _opacity(self, plane: np.ndarray) -> np.ndarray:
        dtype = self.stack.dtype
        return plane[..., -1:] / (self.stack.encoding.white or (1 if dtype.kind == "f" else np.iinfo(dtype).max))


@contextlib.contextmanager
def _rewriting(file: Path, target: Path, axes: str | None) -> Iterator[PictureFile]:
    """Open `file`, once it is certain that its result can be written. An error in the block then names it."""
    _require_picture(file)
    with _naming(file):
        if file.suffix.lower() == ".npy":
            source = load_array(file, (axes or default_axes(map_array(file).shape)).upper())
        elif axes is not None:
            raise DataError(f"{file} names its own axes. `axes=` is for .npy files.")
        else:
            source = load_picture(file)
    if source.is_animated:
        raise DataError(f"{file} is an animation. Save it as a TIFF stack, or each frame as a file of its own.")
    require_format_for(target, source)
    if target.is_dir():
        raise DataError(f"{target} is a folder, so the result for {file} cannot have that name.")
    if source.format == "TIFF" and (maker := immovable_tags(file)):
        if is_among(target, [file]):
            raise DataError(f"{file} has {maker} tags, which would be lost. Write the result to another file.")
        _LOG.warning(f"{file} has {maker} tags, which are not copied to {target}.")
    with claimed_file(target), _naming(file):
        yield source


@contextlib.contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(f"{file}: {error}") from error


def _require_picture(file: Path) -> None:
    if file.suffix.lower() != ".npy" and format_of(split_member(file)[0]).family != "images":
        raise DataError(f"{file} is no picture. Give an image file or a .npy file.")


def _targets(out: Path, images: Sequence[Path], *, overwrite: bool, also_read: Sequence[Path] = ()) -> list[Path]:
    """A file for each image's result: `out` itself, or one of the image's name if `out` is a folder."""
    if out.is_dir() or not out.suffix:
        files = [out / (image.name if image.suffix.lower() in WRITABLE else f"{image.stem}.png") for image in images]
    elif len(images) == 1:
        files = [out]
    else:
        raise ValueError(f"There are {len(images)} images, so `out=` must be a folder, not {out}.")

    sources: dict[str, Path] = {}
    inputs = {_identity(split_member(file)[0]) for file in [*images, *also_read]}
    for image, file in zip(images, files):
        name = file.name.casefold()  # Many file systems ignore case.
        if name in sources:
            raise ValueError(f"{sources[name]} and {image} would both be written to {file}. Do them one at a time.")
        sources[name] = image
        if not overwrite and file.exists() and _identity(file) in inputs:
            raise ValueError(f"{file} is an input. Choose another `out=`, or pass `overwrite=True` to replace it.")
    return files


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino
