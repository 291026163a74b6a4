"""Language models of Mamba-130m's and SmolLM2-135M's sizes, on recir and on llama.cpp."""
