"""What a launch that generates images needs first: its data and its teacher."""
