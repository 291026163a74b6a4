"""Offline models with strides and look-ahead, streamed by recir and by tract."""
