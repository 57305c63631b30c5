"""The commands that run models. They join `chatplate` by entry point, and import torch only when run."""
