"""Images and videos: finding their files, their tokens in a conversation, and their pixels."""
