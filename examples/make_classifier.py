"""Train and save the model in examples/classifier. It classifies four patterns, with Swish and TopK.

python examples/make_classifier.py      # needs Paddle 3
"""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from patterns import NAMES, generate_images


class Classifier(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2D(1, 8, 3), nn.BatchNorm2D(8), nn.Swish(), nn.AdaptiveAvgPool2D(1))
        self.head = nn.Linear(8, len(NAMES))

    def compute_logits(self, images: paddle.Tensor) -> paddle.Tensor:
        return self.head(self.features(images).flatten(1))

    def forward(self, images: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        return paddle.topk(nn.functional.softmax(self.compute_logits(images)), k=2)


def main() -> None:
    paddle.seed(0)
    generator, model = np.random.default_rng(0), Classifier()
    optimizer = paddle.optimizer.Adam(0.03, parameters=model.parameters())
    for _ in range(300):
        labels = generator.integers(len(NAMES), size=32)
        images = paddle.to_tensor(generate_images(labels, generator))
        nn.functional.cross_entropy(model.compute_logits(images), paddle.to_tensor(labels)).backward()
        optimizer.step()
        optimizer.clear_grad()
    model.eval()
    spec = paddle.static.InputSpec([None, 1, None, None], "float32", "images")
    paddle.jit.save(model, str(Path(__file__).parent / "classifier" / "model"), input_spec=[spec])


if __name__ == "__main__":
    main()
