"""Video files of many kinds. Only the processes of tests/vision_process.py can import PyAV."""

from fractions import Fraction
from unittest import mock

import numpy as np


def write_video(
    path,
    frames=40,
    size=(32, 16),
    codec="libx264",
    times=None,
    rotation=0,
    pixel_format="yuv420p",
    x264="open-gop=1",
    **options,
):
    """Moving noise at 10 frames a second, with a key frame in ten, and reordered frames between.

    `times` are the frames' own, in tenths of a second.
    """
    import av

    width, height = size
    noise = np.random.default_rng(frames).integers(
        256, size=(height, width + frames, 3), dtype="u1"
    )
    reordering = {"bf": "2", "x264-params": f"scenecut=0:b-adapt=0:threads=1:{x264}"}
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, 10, {"g": "10", **reordering})
        stream.width, stream.height, stream.pix_fmt = *size, pixel_format
        if rotation:
            stream.set_display_rotation(rotation)
        for number, time in enumerate(times or range(frames)):
            frame = av.VideoFrame.from_ndarray(noise[:, number : number + width].copy(), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def all_frames(path):
    """From the first to the last, in the colours of FFmpeg's scale filter, as in torchcodec."""
    import av

    with av.open(str(path)) as container:
        graph, frames = av.filter.Graph(), []
        filters = graph.add("scale", "flags=bicubic:interl=0"), graph.add("format", "rgb24")
        source = graph.add_buffer(container.streams.video[0])
        graph.link_nodes(source, *filters, graph.add("buffersink")).configure()
        for frame in container.decode(video=0):
            graph.push(frame)
            frames.append(graph.pull().to_ndarray())
    return np.stack(frames)


def with_transformers_own_pyav_reader():
    """Processors use torchcodec, whose wheels do not load beside a CPU build of torch."""
    from transformers.video_processing_utils import VideoProcessorMixin
    from transformers.video_utils import load_video

    def fetch(_processor, paths, sample_indices_fn):
        loaded = (load_video(p, backend="pyav", sample_indices_fn=sample_indices_fn) for p in paths)
        return list(zip(*loaded, strict=True))

    return mock.patch.object(VideoProcessorMixin, "fetch_videos", fetch)
