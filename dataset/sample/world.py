"""What the sample is about. Model-written. A `Word` is one thing in English and in Chinese."""

from typing import NamedTuple


class Word(NamedTuple):
    en: str
    zh: str


def _words(text: str) -> list[Word]:
    return [Word(*pair.split()) for pair in text.split(",")]


# Each continent's countries, with their capitals.
_PLACES = {
    Word("Asia", "亚洲"): (
        "China 中国, Beijing 北京",
        "Japan 日本, Tokyo 东京",
        "Thailand 泰国, Bangkok 曼谷",
        "Vietnam 越南, Hanoi 河内",
        "Iraq 伊拉克, Baghdad 巴格达",
    ),
    Word("Europe", "欧洲"): (
        "France 法国, Paris 巴黎",
        "Germany 德国, Berlin 柏林",
        "Italy 意大利, Rome 罗马",
        "Spain 西班牙, Madrid 马德里",
        "Britain 英国, London 伦敦",
        "Greece 希腊, Athens 雅典",
        "Poland 波兰, Warsaw 华沙",
    ),
    Word("Africa", "非洲"): (
        "Egypt 埃及, Cairo 开罗",
        "Kenya 肯尼亚, Nairobi 内罗毕",
        "Ghana 加纳, Accra 阿克拉",
    ),
    Word("North America", "北美洲"): (
        "Canada 加拿大, Ottawa 渥太华",
        "Cuba 古巴, Havana 哈瓦那",
    ),
    Word("South America", "南美洲"): (
        "Peru 秘鲁, Lima 利马",
        "Chile 智利, Santiago 圣地亚哥",
        "Brazil 巴西, Brasilia 巴西利亚",
    ),
}
CAPITALS = {_words(pair)[0]: _words(pair)[1] for pairs in _PLACES.values() for pair in pairs}
CONTINENTS = {_words(pair)[0]: continent for continent, pairs in _PLACES.items() for pair in pairs}

DAYS = _words(
    "Monday 星期一, Tuesday 星期二, Wednesday 星期三, Thursday 星期四, "
    "Friday 星期五, Saturday 星期六, Sunday 星期日"
)
DAY_AFTER = dict(zip(DAYS, DAYS[1:] + DAYS[:1], strict=True))

# From small to large. Only animals of different rows are compared.
_BY_SIZE = (
    "ant 蚂蚁, bee 蜜蜂",
    "mouse 老鼠, frog 青蛙",
    "cat 猫, rabbit 兔子, duck 鸭子",
    "wolf 狼, goat 山羊",
    "tiger 老虎, lion 狮子",
    "horse 马, cow 牛",
    "elephant 大象",
    "whale 鲸鱼",
)
SIZES = {animal: size for size, row in enumerate(_BY_SIZE) for animal in _words(row)}

# Phrases to translate are a number, a colour and a thing. Chinese counts each thing with its own word.
NUMBERS = _words("two 两, three 三, four 四, five 五, six 六, seven 七, eight 八, nine 九")
COLOURS = _words("red 红色, blue 蓝色, green 绿色, yellow 黄色, black 黑色, white 白色")
_BY_MEASURE_WORD = {
    "只": "cats 猫, dogs 狗, birds 鸟",
    "本": "books 书",
    "辆": "cars 汽车",
    "朵": "flowers 花",
    "个": "apples 苹果, cups 杯子",
    "支": "pens 笔",
    "顶": "hats 帽子",
}
MEASURE_WORDS = {thing: measure for measure, row in _BY_MEASURE_WORD.items() for thing in _words(row)}

_THINGS = [*CAPITALS, *CAPITALS.values(), *_PLACES, *DAYS, *SIZES, *NUMBERS, *COLOURS, *MEASURE_WORDS]
CHINESE_WORDS = [word.zh for word in _THINGS]

_SKILLS = Word(
    "I know a few capitals, continents and weekdays. I can compare animals and translate short phrases.",
    "我知道一些首都、大洲和星期，会比较动物的大小，还会翻译短语。",
)

# A reply, and the messages that get it.
SMALL_TALK = {
    "Hello! Ask me a question.": "Hello!|Hi!|Hey!|Good morning!|Hello there!|How are you?",
    "你好！问我一个问题吧。": "你好！|您好！|嗨！|早上好！|你好吗？|在吗？",
    "I am PocketMind, a tiny language model.": "Who are you?|What is your name?|Hello, who are you?",
    "我是 PocketMind，一个很小的语言模型。": "你是谁？|你叫什么名字？|你好，你是谁？|介绍一下你自己。",
    _SKILLS.en: "What can you do?|What do you know?|Help!",
    _SKILLS.zh: "你能做什么？|你会什么？|你知道什么？",
    "You are welcome!": "Thanks!|Thank you!",
    "不客气！": "谢谢！|谢谢你！",
    "Goodbye!": "Bye!|Goodbye!|See you!",
    "再见！": "再见！|拜拜！",
}

# What lies outside this world gets an honest refusal.
UNKNOWN = Word("Sorry, I have not learned that.", "抱歉，这个我还没有学过。")
OTHER_COUNTRIES = _words(
    "Mexico 墨西哥, India 印度, Norway 挪威, Sweden 瑞典, Turkey 土耳其, Nepal 尼泊尔, Finland 芬兰, "
    "Australia 澳大利亚, Korea 韩国, Portugal 葡萄牙"
)
OTHER_TOPICS = _words(
    "music 音乐, history 历史, rain 下雨, football 足球, physics 物理, cooking 做饭, sleep 睡眠, money 金钱, "
    "spring 春天, programming 编程, travel 旅行, health 健康, films 电影, stars 星星, water 水, work 工作"
)
OTHER_REQUESTS = Word(
    "Write a poem about {}.|Tell me a joke about {}.|Why does {} matter?|How do I learn {}?|What is {}?|"
    "Give me some advice on {}.|Explain {}.|Do you like {}?",
    "写一首关于{}的诗。|讲个{}的故事。|{}为什么重要？|怎么学习{}？|什么是{}？|"
    "给我一些{}方面的建议。|解释一下{}。|你喜欢{}吗？",
)
