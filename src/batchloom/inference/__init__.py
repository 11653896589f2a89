"""Using trained models: transcribe, align, generate, speak, decide."""
