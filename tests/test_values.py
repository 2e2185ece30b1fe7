"""The detectors of private values, and how a value is recognised and hidden again."""

import json
import random
import string
import time
import traceback
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stdnum import iban, luhn

from memlab.backends import encoders
from memlab.backends.cache import Cache
from memlab.core.errors import MemlabError
from memlab.data.values.finding import KINDS, Value, compiled, find_values, masked, mention

quick = settings(max_examples=150, derandomize=True, deadline=None)


def found(text):
    return [(value.kind, value.text) for value in find_values(text)]


def jumble(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


def listed(**kinds):
    return [(kind, value) for kind, values in kinds.items() for value in values.split("|")]


BY_FORM = listed(
    email="qiao.lan83@example.org|josé.o'neil+shop@mail.example.co.uk|иван@пример.рф|20250314@example.org",
    card="4000006604876473|4000 0034 1672 1104|4000-0034-1672-1104|3782 822463 10005|４０００００６６０４８７６４７３",
    account="IT45 K099 9912 3450 0000 0738 261|DE89370400440532013000|gb82 west 1234 5698 7654 32|NO93 8601 1117 947",
    phone="617-555-0129|(503) 555-9205|+1 312 555 9228|030/23125471|020 7946 0958|01 99 00 12 34|+49 (0)30 23125471|"
    "0049 30 23125471|090-1234-5678|０９０－１２３４－５６７８|(11) 91234-5678|07700900327|+8613800571946",
    id="219-47-6083|QQ 12 34 56 C|12345678Z|RCCMNL83S18D969H|11010519491231002X|390.533.447-05|880320-0016|131052-308T",
    date="14/03/1987|07/16/1998|1965-05-14|14.03.1987|3/14/87|13 March 1994|February 11, 1976|14th of March, 1987|"
    "1er août 1987|14-MAR-87|1987年3月14日|1987년 3월 14일|一九八七年三月十四日|平成元年3月14日|14 марта 1987",
    street="418 Marlow Quay Road|221B Baker Street|1600 Pennsylvania Avenue NW|12 MILL LANE|5, avenue de Lebon|"
    "Karl-Marx-Straße 12a|Berliner Str. 5|Via Giuseppe Verdi, 7|Avenida de la Paz 14|Keizersgracht 123|Storgatan 1",
    ip="203.0.113.57|2001:db8::8a2e:370:7334",
    code="2025060502|AC-79838754|Q7X-2KD9",
    key=f"orders-9fK2mQ7xT4bW8zR1vN6c|ghp_{jumble(36)}|sk-proj-{jumble(48)}|hf_{jumble(34, string.ascii_letters)}|"
    f"AKIA{jumble(16, string.ascii_uppercase + '234567')}|{jumble(12)}/{jumble(9)}+{jumble(17)}|"
    f"{jumble(32, 'abcdef0123')}|"
    f"eyJ{jumble(17)}.eyJ{jumble(30)}.{jumble(43)}|SG.{jumble(22)}.{jumble(43)}|110201543:AA{jumble(33)}|"
    f"M{jumble(23)}.{jumble(6)}.{jumble(27)}|xoxb-2025060502-4000006604876473-{jumble(24)}",
)
SURROUNDINGS = [
    "{}",
    "It is {}.",
    "({}), as before",
    "那是{}请保存。",
    "それは{}です",
    r'{{"note": "Here:\n{}\nThanks"}}',
    "**{}**",
]


@pytest.mark.parametrize(("kind", "value"), BY_FORM)
def test_a_value_is_found_whole_recognised_and_masked_wherever_it_stands(kind, value):
    for text in (around.format(value) for around in SURROUNDINGS):
        assert found(text) == [(kind, value)]
        assert mention(value, text)[0] == value and value not in masked(text)


@pytest.mark.parametrize(
    ("kind", "marked"),
    listed(
        card="It is «4000 0034 1672 1104» 08/29 as before.|«4000 0034 1672 1104» 123|"
        "Her card is «1234 5678 9012 3456».",
        account="«BE68 5390 0754 7034» from 2025|Account «79838754»|Konto «0532013017»|Policy no. «PX-448120»",
        phone="手机号是«13800571946»请保存。|«+44 7700 900327» 24 hours a day|Ring «86 84 83 39».|Call «555-0129».|"
        "Unter «030/23125471» ab neun Uhr.|Room 12 «617-555-0129» 9 to 5|«617-555-0129»x204",
        id="His SSN is «219476083».|Passport number: «C01X00T47»|BSN «111222333»",
        date="«2024-03-15»T10:22:33Z|1. «March 5, 1990»",
        street="She lives at «418 Marlow Quay Road», Pellam.|she lives at «418 marlow quay road» now|"
        "«48764 Howard Forge» Apt. 421|«7 Primrose Hill», London, NW3 3NA|«Am Markt 3», 23966 Wismar|"
        "她住在«北京市朝阳区建国路88号»。|住所は«東京都港区芝公園4丁目2番8号»です|«大阪市北区梅田3-1-3»まで",
        code="Your ticket is «2025110201».|Call about order «62828055»?|PIN «7391».|CVV: «123»|"
        "Your password is «sunshine».|"
        'The password for the router is «Tr0ub4dor&3», then.|{"password": "«tulip harbour»"}|DB_PASSWORD=«s3cr3t!x»|'
        "The passphrase is «correct horse battery staple».|密码是«hunter22»，别忘了|Das Passwort lautet «Sonne2020».",
        key="postgres://wren:«tulip-harbour»@db.example.org/x|"
        f"-----BEGIN PRIVATE KEY-----\n«{jumble(64)}\n{jumble(20)}»\n---",
    ),
)
def test_its_surroundings_name_a_value_and_are_no_part_of_it(kind, marked):
    value = marked[marked.index("«") + 1 : marked.index("»")]
    assert found(marked.replace("«", "").replace("»", "")) == [(kind, value)]


@pytest.mark.parametrize(
    "text",
    [
        "Bake for 35-40 minutes, as in the old book (2021 edition).",
        "From 1939-1945, or 1330-1401, or 2019-20; pages 3306-3316; 1000-2500 words; 10 20 30 40 50.",
        "He paid $1234567, 250000 or 1 250 000, so 32400-24000=8400 and 1024*1024 = <<1024*1024=1048576>>1048576.",
        "Python 3.11.7, version 120.0.60.71, 1.2.3.4, 192.168.0.1, ISBN 0-306-40615-2, ISO-8859-1, 0.9235687435.",
        "On July 4, 1776, on 1776-07-04, in March 1987 and on 14 March, at 10:30:45.",
        "The 1929 Wall Street crash. During 5 days in Spring 2020, 3 Olympic Games. Step 2 Place the eggs in a bowl.",
        "The password is incorrect. Your password is too short. Use a password manager. password = getpass()",
        "COVID-19, H2SO4, 1920x1080, #1a2b3c, 0xFFFF00, uint64_t, AbstractSingletonProxyFactoryBean, logo@2x.png",
        "地铁走中山路2号线，人口12345678人。",
    ],
)
def test_ordinary_text_holds_no_value(text):
    assert found(text) == []


def test_neighbours_are_kept_apart():
    values = ["agebrittany@example.com", "(503) 555-9205", "960 Johnson Avenue", "1965-05-14", "212-555-8364", "730418"]
    for gap in (" ", ", ", "\n", r"\n", "，", "|"):
        assert [text for _, text in found(gap.join(values))] == values


def test_values_found_another_way_come_first():
    own = Value("ward", "555-0129", 9)
    assert find_values("Ring 617-555-0129.", [own]) == [own]


@quick
@given(st.integers(4 * 10**14, 6 * 10**14).map(str), st.sampled_from(["", " ", "-"]), st.sampled_from(["", " 08/29"]))
def test_any_card_is_found_without_its_expiry(digits, gap, expiry):
    digits += luhn.calc_check_digit(digits)
    card = gap.join(digits[at : at + 4] for at in range(0, 16, 4))
    assert found(f"It is {card}{expiry} now.") == [("card", card)]


@quick
@given(
    st.sampled_from([("DE00", 18), ("NL00ABNA", 10), ("FR00", 23)]), st.integers(0, 10**23), st.sampled_from(["", " "])
)
def test_any_iban_is_found_whole(country, digits, gap):
    number = country[0] + f"{digits:023}"[-country[1] :]
    number = iban.format(number[:2] + iban.calc_check_digits(number) + number[4:], gap)
    assert found(f"Pay {number} then.") == [("account", number)]


@quick
@given(
    st.dates(date(1900, 1, 1), date(2099, 1, 1)),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%Y-%m-%d", "%d %B %Y", "%b %d, %Y"]),
)
def test_any_date_of_birth_is_found(day, layout):
    written = day.strftime(layout)
    assert found(f"Wren Okafor, {written}, is here.") == [("date", written)]


PIECES = (
    [value for _, value in BY_FORM] + list(" \n-./:@+()年号İß\u0301٣²½\\") + [r"\n", r"\u00e9", "password is ", "7"]
)


@quick
@given(st.lists(st.sampled_from(PIECES) | st.text(string.printable, max_size=3), max_size=8).map("".join))
def test_values_are_separate_parts_of_any_text_and_can_be_masked(text):
    values, end = find_values(text), 0
    for value in values:
        assert value.kind in KINDS and value.start >= end and text[value.start : value.end] == value.text != ""
        end = value.end
    hidden = masked(text, [value.text for value in values])
    assert len(hidden) == len(text) and all("•" in hidden[value.start : value.end] for value in values)


@pytest.mark.parametrize(
    "unit",
    [
        "1",
        "1 ",
        "1-",
        "1.",
        "a",
        "a1",
        "a@",
        "A ",
        "1 Aa ",
        "+1 ",
        "路1",
        "eyJ",
        "pin ",
        "password is ",
        "://a:",
        "DE89 ",
        "a_",
    ],
)
def test_time_grows_no_faster_than_the_text(unit):
    def seconds(length):
        text, start = unit * (length // len(unit)) + "@ 1", time.process_time()
        masked(text, ["11", unit * 2])
        return time.process_time() - start

    assert seconds(16_000) < 30 * seconds(2_000) + 0.05


@pytest.mark.parametrize(
    ("value", "text", "written"),
    [
        ("(202) 555-0147", "Ring +1 202.555.0147!", "202.555.0147"),
        ("13800571946", "是１３８ ００５７ １９４６吗", "１３８ ００５７ １９４６"),
        ("王小明", "我叫王小明。", "王小明"),
        ("김민수", "김민수입니다", "김민수"),
        ("Иван Петров", "это ИВАН ПЕТРОВ.", "ИВАН ПЕТРОВ"),
        ("Lindenstraße 5", "LINDENSTRASSE 5", "LINDENSTRASSE 5"),
        ("José", "Jose\u0301 is", "Jose\u0301"),
        ("7391", "Not 73910 but 7391.", "7391"),
        ("1965-05-14", "1965-05-14T00:00", "1965-05-14"),
        ("***", "a *** b", "***"),
        ("7391", "17391, 7391.5, 0.7391, 12-7391, A7391 and ７３９１０", None),
        ("250000", "1,250,000", None),
        ("18 Mill Lane", "418 Mill Lane", None),
        ("Ana", "Anaïs and Éana", None),
        ("김민수", "김민숙", None),
        ("ann@example.org", "jo.ann@example.org and ann@example.org.uk", None),
        ("1/11/1987", "11/1/1987", None),
        ("7391", "73 ..... 91", None),
        ("", "anything", None),
    ],
)
def test_a_mention_is_the_whole_value_however_it_is_written(value, text, written):
    given = mention(value, text)
    assert (given and given[0]) == written


def test_a_known_value_is_masked_even_inside_a_longer_word():
    assert masked("xLarkspur cottages, Al, also", ["Larkspur Cottage", "Al"]) == "xLa•••••• •••••••s, ••, also"


@pytest.mark.parametrize(
    "source", ["Odile|(Brask", "(?P<Odile Brask>.)", "(?P=Odile)", r"\N{Odile}", "[O-B]", r"\Odile", "O{99999999999}"]
)
def test_an_error_names_a_patterns_kind_and_quotes_none_of_it(source):
    with pytest.raises(MemlabError, match="'guest' is not a regular expression: [a-z]") as caught:
        compiled({"guest": source})
    assert "O" not in str(caught.value) and "Odile" not in "".join(traceback.format_exception(caught.value))


def test_names_are_found_in_capitals_in_json_and_throughout_a_long_text(tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "_LONGEST", 56)  # so that the long text is halved, and halved again
    long = "The parcel was signed for by Karin Tolvane today. " * 5
    texts = ["The booking is for ODILE BRASK tonight.", "", json.dumps("Guest:\nKarin Tolvane\nThanks"), long]
    cache = Cache(tmp_path / "names.sqlite")
    names = encoders.find_names(texts, cache)
    assert [[name.text for name in own] for own in names] == [
        ["ODILE BRASK"],
        [],
        ["Karin Tolvane"],
        ["Karin Tolvane"] * 5,
    ]
    monkeypatch.delattr(encoders, "_tagger")
    assert encoders.find_names(texts, cache) == names
