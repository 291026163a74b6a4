"""A language model of Mamba-130m's sizes, on recir and on llama.cpp."""
