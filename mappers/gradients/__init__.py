"""The gradient operators that `paddle.grad` leaves in an inference program."""
