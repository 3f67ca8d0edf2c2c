"""Which tokens of a GGUF vocabulary are special, and which end a text, by llama.cpp's rules.

A file need not say. Some tokens are known by their names, whatever type the file gives them.
"""

from __future__ import annotations

from fusewright.checkpoints.config import Settings

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_ENDS = """
    </s> <eos> [EOS] <|endoftext|> <|end_of_text|> <\uff5cend▁of▁sentence\uff5c>
    <EOT> _<EOT> [EOT] <|eot|> <|eot_id|> <|eom_id|> <|end|> <|im_end|> <|ifm|im_end|>
    <end_of_turn> <end_of_utterance> <turn|> [e~[
    <|call|> <|calls|> <|flush|> <|return|> <|tool_response>
""".split()
_INFILL = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> "
    "<|code_middle|> <|middle|> <|plamo:fim_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
"""The names that a fill-in-the-middle token may have, if no key gives its id."""
_OLDER_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_ENDING_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_SENTENCEPIECE = {"unknown": 0, "bos": 1, "eos": 2}
_VISIBLE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
"""These frame the parts of one reply, so they stay in its text."""


class TokenRoles:
    """A vocabulary's `tokens`, their `kinds` and `ids`, and the ids that end a text in `ends`."""

    def __init__(self, keys: Settings):
        """`keys` are those under `tokenizer.ggml.`."""
        self._keys, self.tokens = keys, keys.listed("tokens", str)
        count = len(self.tokens)
        self.kinds = [*keys.listed("token_type", int, [NORMAL] * count, count)]
        self.ids = {token: number for number, token in enumerate(self.tokens)}
        self.ends = {x for role in _ENDING_ROLES if (x := self._id(role)) is not None}
        for role, names in _INFILL.items():
            if self._id(role) is None and self._id(_OLDER_KEYS.get(role, role)) is None:
                first = [x for x in names.split() if x in self.ids][:1]
                self._set(first, CONTROL, ends=role in _ENDING_ROLES)
        turns = ["<|user|>", "<|observation|>"] if keys.values.get("pre") == "flint" else []
        self._set(_ENDS + turns, CONTROL, ends=True)
        self._set([*_VISIBLE], USER_DEFINED, ends=False)
        if self._has("<|call|>", "<|calls|>") and self._has("<|return|>", "<|flush|>"):
            self._set(["<|end|>"], USER_DEFINED, ends=False)  # It ends only a part of a reply.
        if self._has("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="'):
            self._set(["</s>"], NORMAL, ends=False)  # It is HTML's tag.

    def name(self, role: str) -> str | None:
        """The text of the token with a role such as `bos`, `eos` or `unknown`."""
        return None if (number := self._id(role)) is None else self.tokens[number]

    def _id(self, role: str) -> int | None:
        usual = _SENTENCEPIECE.get(role) if self._keys.values.get("model") == "llama" else None
        given = self._keys.values.get(f"{role}_token_id"), usual
        return next((x for x in given if type(x) is int and 0 <= x < len(self.tokens)), None)

    def _has(self, *names: str) -> bool:
        return any(x in self.ids for x in names)

    def _set(self, names: list[str], kind: int, ends: bool) -> None:
        ids = {self.ids[x] for x in names if x in self.ids}
        for number in ids:
            self.kinds[number] = kind
        self.ends = self.ends | ids if ends else self.ends - ids
