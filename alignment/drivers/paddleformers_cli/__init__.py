"""PaddleFormers' own `paddleformers-cli train`, on a copy of the user's recipe."""
