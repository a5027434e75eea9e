"""Run the exported example on ONNX Runtime: python examples/run_classifier.py MODEL.onnx"""

import sys

import numpy as np
import onnxruntime
from patterns import NAMES, generate_images

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
scores, classes = session.run(None, {"images": generate_images(np.arange(len(NAMES)), np.random.default_rng(1))})
for name, best_scores, best_classes in zip(NAMES, scores, classes):
    predictions = ", ".join(f"{NAMES[index]} {score:.1%}" for index, score in zip(best_classes, best_scores))
    print(f"a picture of {name}: {predictions}")
