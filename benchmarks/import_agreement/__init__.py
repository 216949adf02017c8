"""Axolotl and LLaMA-Factory as judges of `launch import`."""
