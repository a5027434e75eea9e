"""A Paddle program in SSA form, and the signatures of its operators."""
