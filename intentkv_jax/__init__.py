"""IntentKV: an inference engine for long agent sessions."""
