"""Buffers video frames on disk, and writes them atomically as a GIF or MP4 file."""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from plywise.core.errors import RunError, UsageError, require_extra
from plywise.storage.atomic_files import replace_atomically
from plywise.tools.video.canvas import BLACK, PALE_GREY, WHITE

PAUSE_SECONDS = 1.5
"""The display duration of each episode's final frame."""
MAX_PALETTE_FRAMES = 16
"""The number of frames sampled to choose the GIF palette."""


class FrameRecord(NamedTuple):
    step: int
    is_final: bool
    byte_offset: int
    byte_count: int
    """The size of the compressed frame at `byte_offset` in the spool file."""


class VideoWriter(contextlib.ExitStack):
    """Keeps at most `max_frames` frames, doubling `stride` so that they stay evenly spaced."""

    def __init__(self, out: str | os.PathLike[str], max_frames: int):
        """Raises `UsageError` if `out` is not writable, before any episode runs."""
        super().__init__()
        self.output_path = Path(out).expanduser()
        # The user's environment may change the working directory.
        self._resolved_path, self._max_frames = self.output_path.resolve(), max_frames
        self._is_mp4 = self.output_path.suffix.lower() == ".mp4"
        if self._is_mp4:
            require_extra("an mp4 file", "video", "av")
        elif self.output_path.suffix.lower() != ".gif":
            raise UsageError(f"out must end in .gif or .mp4, got {str(out)!r}")
        if self._resolved_path.exists() and not self._resolved_path.is_file():
            raise UsageError(f"cannot write {self.output_path}: it is not a regular file")
        try:
            tempfile.TemporaryFile(
                dir=next(filter(Path.exists, self._resolved_path.parents))
            ).close()
        except OSError as error:
            raise UsageError(f"cannot write {self.output_path}: {error.strerror}") from error
        self._spool_file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self.frames: list[FrameRecord] = []
        self.stride = 1

    def should_record(self, step: int, *, is_final: bool = False) -> bool:
        """Returns whether to keep the frame at index `step` of its episode."""
        return is_final or step % self.stride == 0

    def add_frame(self, image: Image.Image, step: int, *, is_final: bool = False) -> None:
        """Appends `image`, and drops frames if there are more than `max_frames`."""
        self._frame_size, compressed_pixels = image.size, zlib.compress(image.tobytes(), 1)
        try:
            byte_offset = self._spool_file.tell()
            while (written_bytes := self._spool_file.tell() - byte_offset) < len(compressed_pixels):
                self._spool_file.write(compressed_pixels[written_bytes:])
        except OSError as error:
            raise RunError(f"could not write {self.output_path}: {error}") from error
        self.frames.append(FrameRecord(step, is_final, byte_offset, len(compressed_pixels)))
        while len(self.frames) > self._max_frames:
            self.stride *= 2
            self.frames = [
                frame
                for frame in self.frames
                if self.should_record(frame.step, is_final=frame.is_final)
            ]

    def _read_images(self, stride: int = 1) -> Iterator[Image.Image]:
        for frame in self.frames[::stride]:
            self._spool_file.seek(frame.byte_offset)
            pixels = zlib.decompress(self._spool_file.read(frame.byte_count))
            yield Image.frombytes("RGB", self._frame_size, pixels)

    def write_file(self, fps: float) -> None:
        pause_frames = max(2, round(PAUSE_SECONDS * fps))
        repeat_counts = [pause_frames if frame.is_final else 1 for frame in self.frames]
        with replace_atomically(self._resolved_path) as temporary_path:
            (self._write_mp4 if self._is_mp4 else self._write_gif)(
                temporary_path, repeat_counts, fps
            )

    def _write_gif(self, path: Path, repeat_counts: list[int], fps: float) -> None:
        # A global palette keeps static regions from flickering or being stored again. One palette
        # entry stays free for transparency, which marks unchanged pixels.
        sampled_frames = [
            np.asarray(image)[::2, ::2]
            for image in self._read_images(-(-len(repeat_counts) // MAX_PALETTE_FRAMES))
        ]
        palette = Image.fromarray(np.vstack(sampled_frames)).quantize(
            252, Image.Quantize.MAXCOVERAGE
        )
        palette.putpalette([*WHITE, *PALE_GREY, *BLACK, *(palette.getpalette() or ())[: 3 * 252]])
        images = (
            image.quantize(palette=palette, dither=Image.Dither.NONE)
            for image in self._read_images()
        )
        # GIF frame durations have a resolution of 10 ms.
        durations = [10 * round(100 * count / fps) for count in repeat_counts]
        next(images).save(path, save_all=True, append_images=images, duration=durations, loop=0)

    def _write_mp4(self, path: Path, repeat_counts: list[int], fps: float) -> None:
        import av

        with av.open(str(path), "w", options={"movflags": "faststart"}) as file:
            frame_rate = Fraction(fps).limit_denominator(100)
            codec_options, (width, height) = {"preset": "veryfast", "crf": "20"}, self._frame_size
            stream = file.add_stream("h264", frame_rate, codec_options, width=width, height=height)
            for image, count in zip(self._read_images(), repeat_counts, strict=True):
                for _ in range(count):
                    file.mux(stream.encode(av.VideoFrame.from_image(image)))
            file.mux(stream.encode())
