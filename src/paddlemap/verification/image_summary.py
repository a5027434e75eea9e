"""The result of a comparison on images."""

from __future__ import annotations

from typing import NamedTuple


def format_score_error(score_error: float) -> str:
    """Return a sentence to append. It is empty for 0, which also stands for no matched scores."""
    return f" The scores of matched results differ by at most {score_error:.1e}." if score_error else ""


class ImageResult(NamedTuple):
    """One image, with the two results in words."""

    path: str
    agreement: float
    score_error: float
    paddle_result: str
    onnx_result: str


class ImageVerification(NamedTuple):
    """The agreement of an export with Paddle on `images`."""

    task: str
    metric: str
    runtime: str
    agreement: float
    min_agreement: float
    matched_count: float
    total_count: int
    score_error: float  # the largest difference between the scores of matched results
    image_count: int  # without the unreadable ones
    unreadable: list[str]  # one message for each file
    worst: list[ImageResult]

    def __str__(self) -> str:
        counts = f"{round(self.matched_count, 2):.10g} of {self.total_count}"
        agreement = f"{self.agreement:.2%} ({counts}; minimum {self.min_agreement:.2%})"
        return (
            f"{self.metric[0].upper()}{self.metric[1:]}: {agreement if self.total_count else 'every result is empty'}. "
            f"Images: {self.image_count} compared, {len(self.unreadable)} unreadable."
            f"{format_score_error(self.score_error)}"
        )

    def list_problems(self) -> list[str]:
        """Return a line for each unreadable image, and for each of the worst images that disagrees."""
        return [f"unreadable: {message}" for message in self.unreadable] + [
            f"{image.path}: {image.agreement:.0%}; Paddle: {image.paddle_result}; export: {image.onnx_result}"
            for image in self.worst
            if image.agreement < 1
        ]
