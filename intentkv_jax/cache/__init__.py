"""The host's view of the KV cache: who holds which page. Nothing here touches a device."""
