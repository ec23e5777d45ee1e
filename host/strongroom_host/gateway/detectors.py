"""Finding each built-in kind of sensitive value, and the owners' patterns, in plain text."""

import re
import string
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count
from typing import Any

import re2

from strongroom_host.gateway.encodings import Budget, Span
from strongroom_proto.pseudonyms import ALPHABET, BODY

Detector = Callable[[bytes, Budget], Iterator[Span]]

_CANDIDATE = 32  # what checking one costs, in the budget's bytes

_ISSUED = re.compile(
    rb"""(?: 4\d{3}                                # Visa
           | 6011 | 64[4-9]\d | 65\d\d             # Discover
           | 352[89] | 35[3-8]\d                   # JCB
           | 220[0-4]                              # Mir
         ) \d{12} (?:\d{3})?
       | (?: 5[1-5]\d\d | 222[1-9] | 22[3-9]\d | 2[3-6]\d\d | 27[01]\d | 2720  # Mastercard
           | 5018 | 5020 | 5038 | 5893 | 6304 | 6759 | 676[1-3]                # Maestro
         ) \d{12}
       | 62\d{14,17}                               # UnionPay
       | 3[47]\d{13}                               # American Express
       | 3(?:0[0-5]|[689]\d) \d{11} (?:\d\d)?      # Diners Club
    """,
    re.VERBOSE,
)
# These search the text's shape, with "0" for each digit and "a" for each letter. They start
# with a literal and then look behind, because `re` finds a literal many times faster than a class.
_SHAPE = bytes.maketrans((string.digits + string.ascii_letters).encode(), b"0" * 10 + b"a" * 52)
_CHECK_DIGITS = re.compile(rb"00(?<=aa00)(?<![0a]aa00)")
# Between groups of digits: ASCII's, or a typesetter's. The no-break space may be in Latin-1.
_DASH = rb"(?:-|\xe2\x80[\x90-\x95])"
_GAP = rb"(?:[ .]|%b|\xc2?\xa0|\xe2\x80[\x82-\x8b\xaf])" % _DASH
_NUMBER = re.compile(
    rb"""0000 (?<![0%]0000) (?<!0\.0000)  # not within a number, an escape or a fraction
         (?: 0{10,15} (?!\.00)            # but a spreadsheet puts ".0" after a card
           | (GAP) (?: 0{6} \1 0{4,5} | 0000 (?>(?:\1 0000 (?!0))+) (?:\1 0{2,3})? )
         ) (?!0)
    """.replace(b"GAP", _GAP),
    re.VERBOSE,
)
_NINE_DIGITS = re.compile(
    rb"""000 (?<![0%]000) (?<!0[.-]000)
         (?: (?P<dashed> DASH 00 DASH 0000) | (GAP?) 00 \2 0000 (?!a) ) (?!0|[.-]0[0.-])
    """.replace(b"GAP", _GAP).replace(b"DASH", _DASH),
    re.VERBOSE,
)

_NOT_DIGITS = bytes(range(256)).translate(None, string.digits.encode())
_HEX = string.hexdigits.encode()
_NOT_ALPHANUMERIC = _NOT_DIGITS.translate(None, string.ascii_letters.encode())
# What follows the number on a card's first track, and on its second as a chip has it.
_TRACK = re.compile(rb"\^|[Dd]\d\d(?:0[1-9]|1[0-2])\d{3,}+[Ff]?(?![0-9A-Fa-f])")
_UUID = re.compile(rb"H{8}-H{4}-H{4}-H{4}-H{12}".replace(b"H", b"[0-9A-Fa-f]"))
_DECIMAL_COMMA = re.compile(  # "#" stands for the digits
    rb'(?: [;\t]-?\d+,\#[;\t\r\n]? | (?<![^\n])-?\d+,\#[;\t] | "-?0,\#" ) \Z', re.VERBOSE
)
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")

# From SWIFT's IBAN registry: each country's length, and whether its accounts may have letters.
_DIGITS_ONLY = """
    AE23 AT20 BA20 BE16 BI27 CR22 CZ24 DE22 DJ27 DK18 EE20 EG29 ES24 FI18 FO18 GL18 HR21 HU28 IL23
    IS26 LT20 LY25 ME22 MN20 MR27 NO15 PL28 PT25 RS22 SD18 SE24 SI19 SK24 SO23 ST25 TL23 TN24 VA22
    XK20"""
_WITH_LETTERS = """
    AD24 AL28 AZ28 BG22 BH22 BR29 BY28 CH21 CY28 DO28 FK18 FR27 GB22 GE22 GI23 GR27 GT28 HN28 IE22
    IQ23 IT27 JO30 KW30 KZ20 LB28 LC32 LI21 LU20 LV21 MC27 MD24 MK19 MT31 MU30 NI28 NL18 OM23 PK24
    PS29 QA29 RO24 RU33 SA24 SC31 SM27 SV28 TR26 UA29 VG24 YE30"""
_AFTER_COUNTRY = {
    country[:2].encode(): re.compile(
        rb"\d\d(?:%b?%b){%d}(?![0-9A-Za-z])" % (_GAP, allowed, int(country[2:]) - 4)
    )
    for countries, allowed in ((_DIGITS_ONLY, rb"\d"), (_WITH_LETTERS, rb"[0-9A-Za-z]"))
    for country in countries.split()
}
_PSEUDONYM = re.compile(rb"(?<=\w_)[%b]{%d}\W" % (ALPHABET.encode(), BODY))
_AS_NUMBER = {
    ord(character): str(int(character, 36)) for character in string.digits + string.ascii_letters
}

# The Social Security Administration issues no number with these parts.
_NEVER_ISSUED = re.compile(rb"000|666|9|...00|.....0000")
_SSN_LABEL = re.compile(  # in lower case
    rb"""(?: ssn (?<![0-9a-z+/]ssn) | social[ _-]?security ) (?>s|[ _-]?(?:number|num|no\.?)|)
         (?: (?P<column> "? [ ]* (?: [,;|\t\r\n\]] | :\s*[\[{] ) )
           | (?:[ ]is)? [ "':=>\#]{0,8} (?=\d)
         )
    """,
    re.VERBOSE,
)

_DOMAIN = re.compile(
    rb"""@ (?!v?\d+\.\d)  # not a package's version
         (?: (?:[0-9A-Za-z-]|[\xc3-\xd3][\x80-\xbf]){1,63}+ \. ){1,8}
         ([a-z]{2,24}+|[A-Z][a-z]{1,23}+|[A-Z]{2,24}+) (?![0-9A-Za-z_(])
    """,
    re.VERBOSE,
)
_MAILBOX_REVERSED = re.compile(rb"(?![.+'])(?:[\w.+'-]|[\x80-\xbf][\xc3-\xd3])*(?:\w|[\xc3-\xd3])")
_NO_MAILBOX = re.compile(
    rb"""(?: \\(?:[bfnrt]|u\w{4}|x\w\w) | %\w\w  # an escape, as before a decorator in quoted code
           | ://[\w.~%:+-]* | (?<![\w.+-])git    # a login
         ) \Z
    """,
    re.VERBOSE,
)
_USUAL_ENDINGS = (b"com", b"org", b"net", b"edu", b"gov")
_FILE_ENDINGS = frozenset(
    b"avif css csv gif html jpeg jpg js json pdf png service svg txt webp".split()
)
_CONTROLS = bytes(range(32)).translate(None, b"\t\n\r")

_PEM_LABEL = r"[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_PEM_LINE = r"[0-9A-Za-z+/]{32}"
_SECRETS = (
    # The whole key, or else what there is of it. Its first line alone, as in code, is no secret.
    rf"-----BEGIN {_PEM_LABEL}(?:-?[^-])*{_PEM_LINE}(?:-?[^-])*-----END {_PEM_LABEL}",
    rf"-----BEGIN {_PEM_LABEL}(?:-?[\w\s,.:])*?{_PEM_LINE}[0-9A-Za-z+/=\s]*",
    r"AGE-SECRET-KEY-(?:PQ-)?1[0-9A-Z]{58,}",
    r"strongroom1-[\w-]{40,}(?:\s+[\w-]{40,})*(?:\r?\n[\w-]+)?",  # mail may have wrapped it
    r"\beyJ[\w-]{10,}\.eyJ[\w-]{6,}\.[\w-]*",  # JWT
    r"\b(?:AKIA|ASIA|ABIA|ACCA)[0-9A-Z]{16}\b",  # AWS
    r"""(?i:secret_?access_?key)["']?\s*[:=]\s*["']?(?P<value>[0-9A-Za-z+/]{40,})""",
    r"\bgh[opsur]_[0-9A-Za-z]{36,}|\bgithub_pat_\w{82,}",
    r"\bglpat-[\w.-]{20,}",  # GitLab
    r"\bxox[abeprs]-\d+-[0-9A-Za-z-]{20,}|\bxapp-\d-[0-9A-Za-z-]{20,}",  # Slack
    r"\bhooks\.slack\.com/(?:services|workflows|triggers)/[0-9A-Za-z/]{40,}",
    r"\b[rs]k_(?:live|test|prod)_[0-9A-Za-z]{16,}",  # Stripe
    r"\bsk-(?:proj|svcacct|admin)-[\w-]{40,}|\bsk-[0-9A-Za-z]{48,}",  # OpenAI
    r"\bsk-ant-[a-z]+\d\d-[\w-]{40,}",  # Anthropic
    r"\bAIza[\w-]{35,}|\bGOCSPX-[\w-]{28,}|\bya29\.[\w.-]{40,}",  # Google
    r"\bhf_[A-Za-z]{34,}",  # Hugging Face
    r"\bnpm_[0-9A-Za-z]{36,}|\bpypi-AgEIcHlwaS5vcmc[\w-]{50,}",
    r"\bSG\.[\w-]{22}\.[\w-]{43,}",  # SendGrid
    r"\bhv[bs]\.[\w-]{90,}",  # Vault
)


def cards(text: bytes, budget: Budget) -> Iterator[Span]:
    for number in _NUMBER.finditer(text.translate(_SHAPE)):
        budget.spend(_CANDIDATE)
        for start, end in _cards_in(text, *number.span(), gap=number[1] or b""):
            before, after = text[max(0, start - 24) : start], text[end : end + 24]
            if not _is_part_of_another_value(before, text[start:end], after, budget):
                yield start, end


def _cards_in(text: bytes, start: int, end: int, gap: bytes) -> list[Span]:
    if _is_card(text[start:end]):
        return [(start, end)]
    if not gap:
        return []
    # A year, an expiry date or another card may stand beside a card in groups of four.
    # A longer row is a table of numbers, unless it starts with two cards.
    length = 16 + 3 * len(gap)
    places = range(start, end - length + 1, 4 + len(gap))
    if len(places) > 3:
        listed = sum(_is_card(text[at : at + length]) for at in places[:5:4]) == 2
        places = places[::4] if listed else range(0)
    return [(at, at + length) for at in places if _is_card(text[at : at + length])]


def _is_part_of_another_value(before: bytes, number: bytes, after: bytes, budget: Budget) -> bool:
    """Whether digits that would be a card are in a hash, a UUID, a fraction or an IBAN."""
    text, offset = before + number + after, len(before)
    return (
        _is_in_a_hex_id(before, number, after)
        or _is_in_a_uuid(text, offset)
        or bool(number.isdigit() and _DECIMAL_COMMA.search(before + b"#" + after[:1]))
        or any(start < offset < end for start, end in ibans(text, budget))
    )


def _is_in_a_hex_id(before: bytes, number: bytes, after: bytes) -> bool:
    if not number.isdigit() or _TRACK.match(after):
        return False
    left, right = before.rstrip(_HEX), after.lstrip(_HEX)
    length = len(before + number + after) - len(left + right)
    in_a_word = left.removesuffix(b"0x")[-1:].isalpha() or right[:1].isalpha()
    return length >= 24 or (length in (16, 20) and length > len(number) and not in_a_word)


def _is_card(number: bytes) -> bool:
    digits = number.translate(None, _NOT_DIGITS)
    if not _ISSUED.fullmatch(digits):
        return False
    luhn = digits[::-2] + digits[-2::-2].translate(_DOUBLED)
    return (sum(luhn) - ord("0") * len(luhn)) % 10 == 0


def ibans(text: bytes, budget: Budget) -> Iterator[Span]:
    for check in _CHECK_DIGITS.finditer(text.translate(_SHAPE)):
        budget.spend(_CANDIDATE)
        start = check.start() - 2
        form = _AFTER_COUNTRY.get(text[start : start + 2].upper())
        if form and (rest := form.match(text, check.start())):
            iban = text[start : rest.end()].translate(None, _NOT_ALPHANUMERIC).decode()
            runs_on = _PSEUDONYM.match(text, start, rest.end())  # into the words after a token
            if _is_iban(iban) and not runs_on and not _is_in_a_uuid(text, start):
                yield start, rest.end()


def _is_iban(iban: str) -> bool:
    one_case = iban[1:].isupper() or iban[1:].islower()  # unlike a random id
    in_hex = iban.islower() and not iban.strip(string.hexdigits) and not iban[2:].isdigit()
    return one_case and not in_hex and int((iban[4:] + iban[:4]).translate(_AS_NUMBER)) % 97 == 1


def _is_in_a_uuid(text: bytes, offset: int) -> bool:
    return bool(_UUID.search(text, max(0, offset - 35), offset + 36))


def ssns(text: bytes, budget: Budget) -> Iterator[Span]:
    """Without its dashes, one is like any other number, so it needs a label or a column's name."""
    labelled, column = set(), len(text)
    lower = text.lower()
    for label in _SSN_LABEL.finditer(lower) if b"ssn" in lower or b"social" in lower else ():
        budget.spend(_CANDIDATE)
        if label["column"]:
            column = label.end()
            break
        labelled.add(label.end())
    for number in _NINE_DIGITS.finditer(text.translate(_SHAPE)):
        start, end = number.span()
        in_the_column = start >= column and not text[start - 1 : start].isalpha()
        if number["dashed"] or in_the_column or start in labelled:
            budget.spend(_CANDIDATE)
            if not _NEVER_ISSUED.match(text[start:end].translate(None, _NOT_DIGITS)):
                yield start, end


def emails(text: bytes, budget: Budget) -> Iterator[Span]:
    for domain in _DOMAIN.finditer(text):
        budget.spend(_CANDIDATE)
        at, end = domain.span()
        before, ending = text[max(0, at - 64) : at], domain[1].lower()
        mailbox = _MAILBOX_REVERSED.match(before[::-1])
        if not mailbox or ending in _FILE_ENDINGS or _NO_MAILBOX.search(before):
            continue
        start = at - mailbox.end()
        # Each few megabytes of an image have something like "x@Y.zq", by chance.
        if ending in _USUAL_ENDINGS or end - start >= 18 or _is_amid_text(text, start, end):
            yield start, end


def _is_amid_text(text: bytes, start: int, end: int) -> bool:
    around = text[max(0, start - 12) : end + 12]
    readable = around.decode(errors="ignore").encode().translate(None, _CONTROLS)
    return b"\0" not in around and len(around) - len(readable) <= 4  # each end may split a letter


def secrets(text: bytes, budget: Budget) -> Iterator[Span]:
    for match in _matches(_SECRET, text, budget):
        yield match.span(1) if match[1] else match.span()  # a secret's label may stay


def matching(pattern: str) -> Detector:
    expression = compiled(pattern, groups=False)
    return lambda text, budget: (match.span() for match in _matches(expression, text, budget))


@lru_cache(256)
def compiled(pattern: str, groups: bool = True) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = not groups
    options.max_mem = 2 << 20
    return re2.compile(pattern.encode(), options)


def _matches(expression: Any, text: bytes, budget: Budget) -> Iterator[Any]:
    """One search by RE2 is linear, but to settle each match of `a.*z|a` it reads to the end.

    So only the first few searches see all the text. The rest see a window, which grows until the
    match lies in its first half.
    """
    start = 0
    for found in count():
        window = len(text) if found < 8 else 4096
        while True:
            match = expression.search(text, start, start + window)
            if start + window >= len(text) or (match and match.end() <= start + window // 2):
                break
            window *= 2
        if not match:
            return
        budget.spend(_CANDIDATE * 2)
        yield match
        start = match.end()


_SECRET = compiled("|".join(_SECRETS))
BUILT_IN: dict[str, Detector] = {
    "card": cards,
    "iban": ibans,
    "secret": secrets,
    "email": emails,
    "ssn": ssns,
}
