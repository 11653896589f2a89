"""Write the tokenizer's Unicode class table, by asking the installed tokenizers library about every code point.

    python tools/character_classes.py > src/batchloom/tokenizer/character_classes.json

Stored tokens depend on the table, so change it only together with the version of the library that it follows.
"""

import json

import tokenizers
from tokenizers import pre_tokenizers

# Surrogates are no characters; NUL, which is in no class, keeps their places.
EVERYTHING = "".join("\0" if 0xD800 <= point < 0xE000 else chr(point) for point in range(0x110000))


def runs(pre_tokenizer: pre_tokenizers.PreTokenizer) -> list[tuple[int, int]]:
    return [offsets for _, offsets in pre_tokenizer.pre_tokenize_str(EVERYTHING)]


def main() -> None:
    table: dict[str, object] = {"tokenizers": tokenizers.__version__}
    for name, members in {"letter": r"\p{L}", "mark": r"\p{M}", "number": r"\p{N}", "space": r"\s"}.items():
        table[name] = runs(pre_tokenizers.Split(tokenizers.Regex(f"[^{members}]+"), "removed"))
    # `Digits` does not use the regular expression engine's tables. Its runs alternate, starting with non-digits.
    table["digit"] = runs(pre_tokenizers.Digits(individual_digits=False))[1::2]
    print("{" + ",\n".join(f'"{key}":{json.dumps(value, separators=",:")}' for key, value in table.items()) + "}")


if __name__ == "__main__":
    main()
