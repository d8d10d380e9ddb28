"""Any text as source that plain pdflatex sets, with no package, and how wide it comes out."""

import re
import unicodedata

# In these tables, each word is a character and then its command.
_MATHS = """
    ±pm †dagger ‡ddagger ×times ·cdot ≤leq ≥geq ≠neq ≈approx ∞infty →to ←leftarrow ↑uparrow
    ↓downarrow ÷div √surd ∈in ∇nabla ∂partial ⊕oplus ⊗otimes ∼sim ℓell µmu ∆Delta ϵepsilon ϕphi
    αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi
    ρrho ςvarsigma σsigma τtau υupsilon φvarphi χchi ψpsi ωomega
    ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΥUpsilon ΦPhi ΨPsi ΩOmega
"""
_TEXT = r"""
    \textbackslash ~textasciitilde ^textasciicircum <textless >textgreater |textbar
    ßss æae ÆAE œoe ŒOE øo ØO łl ŁL ıi …dots
"""
_ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0304": "=",
    "\u0306": "u",
}
_ACCENTS |= {
    "\u0307": ".",
    "\u0308": '"',
    "\u030a": "r",
    "\u030b": "H",
    "\u030c": "v",
    "\u0327": "c",
}
_SPELLED = {char: f"\\{char}" for char in "&%$#_{}"}
_SPELLED |= {word[0]: f"$\\{word[1:]}$" for word in _MATHS.split()}
_SPELLED |= {word[0]: f"\\{word[1:]}{{}}" for word in _TEXT.split()}
# After a row's line break a bracket or star would be its option; a grave accent joins ? and !.
_SPELLED |= {char: f"{{{char}}}" for char in "[]*`"}
_SPELLED |= {"–": "--", "—": "---", "‘": "{`}", "’": "'", "“": "{``}", "”": "''"}
_SPELLED |= {"−": "$-$", "′": "$'$", "°": r"$^\circ$"}
_SPELLED |= {char: f"$^{digit}$" for digit, char in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}
_SPELLED |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))
_LONGEST_WORD = 14

# Points of Computer Modern at \small in a 10 pt paper, rounded up. Times is narrower.
_WIDTHS = dict.fromkeys("il.,:;'![]|`′", 2.7) | dict.fromkeys(" fj-", 3.1)
_WIDTHS |= dict.fromkeys("rst()I_", 3.7) | dict.fromkeys("cez†‡", 4.2)
_WIDTHS |= dict.fromkeys("0123456789ago/*–", 4.63) | dict.fromkeys("bdhknpquvxy", 5.2)
_WIDTHS |= dict.fromkeys("ABCDEFGHJKLNOPQRSTUVXYZw±−+=", 7.25)
_WIDEST, _BOLD = 9.6, 1.16


def escaped(text: str) -> str:
    """A character that pdflatex has no glyph for is given by its number, as in `[U+6F22]`."""
    source = "".join(map(_character, _settable(text)))
    return re.sub(r"(?<![\w=.}-])-(?=\d)", "$-$", source)


def breakable(text: str) -> str:
    """For a paragraph: a long word may be broken, after its punctuation if it has any."""

    def word(own: str) -> str:
        if len(own) <= _LONGEST_WORD:
            return escaped(own)
        pieces = re.findall(rf".{{1,{_LONGEST_WORD}}}?(?:[=/_,]|\.(?!\d)|$)|.{{1,7}}", own)
        return r"\allowbreak{}".join(map(escaped, pieces))

    return " ".join(map(word, _settable(text).split(" ")))


def width(text: str, *, bold: bool = False) -> float:
    """In points, and never too little."""
    signed = re.sub(r"-(?=\d)", "−", _settable(text))
    return sum(_WIDTHS.get(char, _WIDEST) for char in signed) * (_BOLD if bold else 1)


def _settable(text: str) -> str:
    spaced = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", unicodedata.normalize("NFC", text))
    return "".join(char if _character(char) else f"[U+{ord(char):04X}]" for char in spaced)


def _character(char: str) -> str:
    """Empty if it cannot be set."""
    if char in _SPELLED or char.isascii():
        return _SPELLED.get(char, char)
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return ""
