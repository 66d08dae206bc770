"""Where the routed experts of a mixture-of-experts layer are kept."""
