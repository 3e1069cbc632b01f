"""The step loop, and what it is built of: where a script stands, when it saves, and whether an update is pending."""
