"""The drafters of speculative decoding, and the policy that says how many drafts a round gets."""
