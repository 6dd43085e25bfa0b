"""Small fixtures for training tests: model-written corpora, a knowledge base, and a randomly initialized BERT."""

import csv
import string
from itertools import cycle

from kbgate.files.corpus import Example
from kbgate.kb.facts import Fact, Redirect
from kbgate.kb.store import KnowledgeBase

WIDTH = 16
REDIRECTS = {"song": "music", "novel": "novel", "dish": "cookbook"}

# By language: each raw type's names, and each label's templates. A {} slot takes a name of the label's type.
NAMES = {
    "zh": {
        "song": "纸月亮 晚风邮差 蓝色站台 逆光海岸 半夏微凉 星屑旅人 橘子汽水 北纬情书 雨巷吉他 "
        "萤火车站 白鸽广场 沙漏恋曲",
        "novel": "剑落长安 万古丹尊 镜城疑案 九霄龙吟 深巷茶馆 荒原领主 青瓷记 末日方舟 锦衣夜巡 "
        "凤栖梧桐 灵墟纪元 孤岛档案",
        "dish": "红烧肉 酸菜鱼 麻婆豆腐 糖醋排骨 宫保鸡丁 番茄炒蛋 清蒸鲈鱼 地三鲜 可乐鸡翅 油焖大虾 蒜蓉菠菜 葱爆羊肉",
    },
    "en": {
        "song": "paper_moon velvet_tide neon_orchard amber_skyline quiet_thunder silver_ferry lemon_avenue glass_river",
        "novel": "iron_duke hollow_crown salt_archive winter_heir ninth_witness ember_throne lost_almanac grey_abbey",
        "dish": "beef_stew apple_crumble pad_thai fish_pie onion_soup lamb_curry potato_rosti mushroom_risotto",
    },
    "ja": {
        "song": "ガラスの夜 星屑ワルツ 青い改札 夕凪メロディ 雨色パレード 春風ポスト 月光サイダー 白い坂道",
        "novel": "鏡の城塞 竜王戦記 古書店の謎 霧の探偵 銀河商人 最後の証人 黒猫館 砂漠の王女",
        "dish": "親子丼 肉じゃが 豚汁 唐揚げ 茶碗蒸し 筑前煮 焼きそば 鯖の味噌煮",
    },
}
TEMPLATES = {
    "zh": {
        "music": "播放{} 我要听{} 放一首{} 播放{}这首歌 来首{} 搜索{} {} 我想听{}这首歌 打开{} 找一下{}",
        "novel": "看小说{} 我要看{} 读一下{} {}最新章节 小说{} 搜索{} {} 看{}这本小说 打开{} 找一下{}",
        "cookbook": "{}怎么做 {}的做法 教我做{} {}的菜谱 怎么做{} 搜索{} {} {}怎么做好吃 我想做{} 找一下{}",
        "weather": "明天天气怎么样啊 今天天气好吗 北京明天天气 上海天气怎么样 后天会下雨吗 明天天气如何 今天多少度 "
        "周末天气预报 明天冷不冷 广州今天下雨吗 查一下天气 明天天气热吗 外面刮风吗 深圳气温多少 "
        "今晚会下雪吗 杭州明天天气好不好",
        "telephone": "给爸爸打电话 打电话给老王 呼叫小李 给姐姐打电话 拨打客服电话 帮我打电话 打给张经理 "
        "给奶奶打个电话 回拨刚才的号码 打电话给妈妈 拨号给公司 呼叫妈妈 我要打电话 给同事打电话 "
        "接通家里电话 重拨上一个号码",
    },
    "en": {
        "music": "play_{} listen_to_{} put_on_the_song_{} i_want_to_hear_{} search_for_{} {} find_{} play_the_song_{}",
        "novel": "read_{} open_the_book_{} next_chapter_of_{} i_want_to_read_{} search_for_{} {} find_{} the_novel_{}",
        "cookbook": "how_do_i_cook_{} recipe_for_{} how_to_make_{} lets_cook_{} search_for_{} {} find_{} {}_recipe",
        "weather": "what_is_the_weather_today will_it_rain_tomorrow is_it_cold_outside weather_in_paris "
        "how_hot_is_it will_it_snow_tonight the_weather_this_weekend is_it_going_to_rain tell_me_the_weather "
        "is_it_windy_today weather_for_tomorrow how_cold_will_it_be",
    },
    "ja": {
        "music": "{}をかけて {}を再生して {}が聴きたい {}という曲を流して {}を検索 {} {}を探して 曲の{}をかけて",
        "novel": "{}を読みたい 小説の{}を開いて {}の続きを読む {}の最新話 {}を検索 {} {}を探して {}という本",
        "cookbook": "{}の作り方 {}のレシピ {}を作りたい {}の材料は {}を検索 {} {}を探して {}の作り方を教えて",
        "weather": "今日の天気は 明日は雨ですか 東京の天気を教えて 外は寒いですか 週末の天気予報 今夜は雪が降る "
        "気温は何度 明日の天気はどう 傘はいるかな 大阪の天気 雨は降りますか 今日は暑いですか",
    },
}


def get_names(language="zh"):
    """Return the names in ``language``, by raw type."""
    return {raw_type: _split_items(names) for raw_type, names in NAMES[language].items()}


def build_examples(language="zh", per_label=None):
    """Return about 100 examples, or the first ``per_label`` of each label. Three labels share some templates."""
    names_by_label = {REDIRECTS[raw_type]: names for raw_type, names in get_names(language).items()}
    examples = []
    for label, templates in TEMPLATES[language].items():
        texts = _split_items(templates)
        if label in names_by_label:
            slot_values = cycle([*names_by_label[label], names_by_label[label][0]])
            texts = list(dict.fromkeys(template.format(next(slot_values)) for template in texts * 3))
        examples += [Example(text, label) for text in texts[:per_label]]
    return examples


def write_corpus(path, examples=None):
    """Write ``examples`` (by default the Chinese corpus) to ``path`` as CSV, and return ``path``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as stream:
        pairs = [(example.text, example.label) for example in (build_examples() if examples is None else examples)]
        csv.writer(stream).writerows([("text", "label"), *pairs])
    return path


def build_kb(path, languages=("zh",), redirects=REDIRECTS):
    """Create a knowledge base with the names in ``languages``, with a domain for each raw type."""
    kb = KnowledgeBase.open(path, create=True)
    with kb.change("build") as change:
        change.replace_redirects("tiny", [Redirect(*rule) for rule in redirects.items()])
        for language in languages:
            change.add(Fact(name, raw_type) for raw_type, names in get_names(language).items() for name in names)
    return kb


def add_names(kb, *facts):
    """Add ``facts``, each a ``(name, raw type)`` pair, to ``kb``."""
    with kb.change("add") as change:
        change.add(Fact(*fact) for fact in facts)


def save_bert(directory, *, layers=2, lowercase=False):
    """Save a random BERT with a WordPiece tokenizer, and return ``directory``.

    Like bert-base-chinese, it has no uppercase letters in its vocabulary, and by default does not lowercase.
    """
    import torch
    import transformers

    letters = string.ascii_lowercase + string.digits
    characters = set().union(*(example.text for language in TEMPLATES for example in build_examples(language)))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(characters.union(letters) - {" "})]
    tokens += [f"##{letter}" for letter in letters]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=2 * WIDTH,
        max_position_embeddings=160,
    )
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.BertModel(config).save_pretrained(directory)
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=lowercase).save_pretrained(directory)
    return directory


def _split_items(text):
    return [item.replace("_", " ") for item in text.split()]
