"""Split, shuffle, pack and mix: which example comes when. Integers only, and a pure function of data and config."""
