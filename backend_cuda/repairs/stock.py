"""The functions that repairs both wrap and use. Imported before any repair is applied."""

import mlx.core as mx

split = mx.split
transpose = mx.transpose
