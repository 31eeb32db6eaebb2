"""PaddleFormers' classes that PaddleFleet builds, trained by the loop of the `paddle` backend."""
