"""Every text model that transformers and PaddleFormers both ship, trained on both."""
