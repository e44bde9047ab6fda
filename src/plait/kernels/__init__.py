"""Operations on local tensors. Each fast one has a `plain_` twin that the tests compare it with."""
