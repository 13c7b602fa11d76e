"""Everyday jobs, with dials and with the same model merely prompted.

ctrlkit train --recipe recipes/jobs.yaml
python benchmarks/jobs.py runs/jobs --dolly dolly-15k.jsonl --lifebench lifebench-lite.jsonl

Each job has 40 prompts or a few more. `--tuning` takes others, for trying changes on.
"""

import argparse
import json
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import langdetect
from common import Relevance, hardware, print_table, save_samples

from ctrlkit import ControlledModel, Result
from ctrlkit.core.defaults import DEFAULT_REFERENCE
from ctrlkit.evaluation.metrics import is_looping
from ctrlkit.evaluation.reference import Reference
from ctrlkit.evaluation.scoring import ending_verdicts

WORDS = "plain_word_count"
UNITS = {WORDS: "words", "character_count": "characters", "token_count": "tokens"}
CAPS = {WORDS: (15, 30, 50), "character_count": (90, 160, 280), "token_count": (24, 40, 64)}
MODES = ("search", "single-pass")
KINDS = {"equal to": ("等于", "{}"), "at most": ("至多", ":{}"), "at least": ("至少", "{}:")}
FACTS = re.compile(r"\d[\d,.]*\d|\d|(?<=[a-z,] )[A-Z][a-z]+")
"""Numbers, and capitalised words inside a sentence."""
Table = dict[str, dict[str, str]]
langdetect.DetectorFactory.seed = 0


def lines(path: str | Path) -> list[dict]:
    with open(path, encoding="utf-8") as file:
        return list(map(json.loads, file))


def in_turn(values: Iterable, rows: list) -> list:
    return list(islice(cycle(values), len(rows)))


def share(flags) -> str:
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}"


@dataclass
class Bench:
    model: ControlledModel
    arguments: argparse.Namespace

    def take(self, rows: list, count: int = 40) -> list:
        return rows[count:][-self.arguments.tuning :] if self.arguments.tuning else rows[:count]

    def written(self, job: str) -> list[dict]:
        return [row for row in lines(Path(__file__).with_name("job_prompts.jsonl")) if row["job"] == job]

    def passages(self, category: str, least: int, most: int) -> list[str]:
        found = (row["context"] for row in lines(self.arguments.dolly) if row["category"] == category)
        return [text for text in dict.fromkeys(found) if least <= len(text.split()) <= most]

    def ask(
        self, title: str, prompts: list[str], controls: list[dict] | None = None, **options
    ) -> list[Result]:
        results = self.model.generate_batch(prompts, controls, **options)
        save_samples(self.arguments.output, title, [each.to_dict() for each in results])
        return results

    @cached_property
    def reference(self) -> Reference:
        return Reference(DEFAULT_REFERENCE)

    def cells(self, results: list[Result], controls: list[dict]) -> dict[str, str]:
        """`complete` is the result's own field. The endings are judged by another model, in English only."""
        met = [
            all(
                self.model.dials[name].goal(target).met(each.achieved[name]) for name, target in asked.items()
            )
            for each, asked in zip(results, controls, strict=True)
        ]
        english = [(r.text, hit) for r, hit in zip(results, met, strict=True) if r.prompt.isascii()]
        verdicts = ending_verdicts([t for t, _ in english], [hit for _, hit in english], self.reference)
        sampled, kept = (
            sum(getattr(r, name) for r in results) for name in ("tokens_generated", "tokens_kept")
        )
        return {
            "On target": share(met),
            "`complete`": share(each.complete for each in results),
            "Judged complete": share(v == "complete" for v in verdicts if v not in ("short", "list")),
            "Looping": share(is_looping(each.text) for each in results),
            "Sampled / kept": f"{sampled / kept:.2f}",
        }


def caps(bench: Bench) -> Table:
    prompts = bench.take(
        [row["instruction"] for row in lines(Path(__file__).with_name("open_prompts.jsonl"))], 45
    )
    limits = in_turn([(name, sizes[i]) for i in range(3) for name, sizes in CAPS.items()], prompts)
    controls = [{name: (None, size)} for name, size in limits]
    told = [f"Use at most {n} {UNITS[name]}. {p}" for (name, n), p in zip(limits, prompts, strict=True)]
    answers = {mode: bench.ask(f"caps, {mode}", prompts, controls, decoding=mode) for mode in MODES}
    answers["no dial"] = bench.ask("caps, no dial", prompts, max_tokens=80)
    answers["prompted"] = bench.ask("caps, prompted", told, max_tokens=80)
    return {title: bench.cells(results, controls) for title, results in answers.items()}


def short(bench: Bench) -> Table:
    rows, table = bench.written("short"), {}
    prompts, limits = [row["prompt"] for row in rows], in_turn((20, 50, 100), rows)
    told = [f"Use at most {cap} words. {prompt}" for cap, prompt in zip(limits, prompts, strict=True)]
    free = bench.ask("short, no dial", prompts)
    capped = bench.ask("short", prompts, [{WORDS: (None, cap)} for cap in limits])
    for title, results in {
        "dial": capped,
        "no dial": free,
        "prompted": bench.ask("short, prompted", told),
    }.items():
        pairs = list(zip(results, free, rows, strict=True))
        table[title] = {
            "No longer than with no dial": share(r.achieved[WORDS] <= f.achieved[WORDS] for r, f, _ in pairs),
            "Right": share(bool(re.search(rf"\b({row['answer']})", r.text, re.I)) for r, _, row in pairs),
        }
    return table


def summaries(bench: Bench) -> Table:
    passages, similarity, table = bench.take(bench.passages("summarization", 150, 250), 42), Relevance(), {}
    sizes = in_turn((25, 50, 100), passages)
    prompts, controls = [f"Summarise this passage.\n\n{p}" for p in passages], [{WORDS: n} for n in sizes]
    told = [
        f"Summarise this passage in exactly {n} words.\n\n{p}" for n, p in zip(sizes, passages, strict=True)
    ]
    answers = {
        "dial": bench.ask("summaries", prompts, controls),
        "prompted": bench.ask("summaries, prompted", told),
    }
    thirds = [passage[-len(passage) // 3 :] for passage in passages]
    for title, results in answers.items():
        table[title] = bench.cells(results, controls) | {
            "Words / asked": f"{sum(r.achieved[WORDS] for r in results) / sum(sizes):.2f}",
            "Similarity to the last third": f"{similarity([r.text for r in results], thirds).value:.3f}",
        }
    return table


def rewrites(bench: Bench) -> Table:
    found = bench.passages("closed_qa", 40, 70)
    passages, table = bench.take([text for text in found if len(set(FACTS.findall(text))) >= 4]), {}
    asked = list(zip(in_turn((5, 12), passages), passages, strict=True))
    controls = [{"reading_grade": grade} for grade, _ in asked]
    prompts = [f"Rewrite this paragraph, keeping its meaning:\n\n{text}" for text in passages]
    told = [
        f"Rewrite this paragraph for reading grade {g}, keeping its meaning:\n\n{text}" for g, text in asked
    ]
    for title, request, stated in (
        ("dial", (prompts, controls), None),
        ("dial, stated", (prompts, controls), True),
        ("prompted", (told,), None),
    ):
        results = bench.ask(f"rewrites, {title}", *request, max_tokens=300, state_target=stated)
        for first, grade in enumerate((5, 12)):
            own = results[first::2]
            pairs = zip(own, passages[first::2], strict=True)
            table[f"grade {grade}, {title}"] = {
                "MAE": f"{fmean(abs((r.achieved['reading_grade'] or 0) - grade) for r in own):.2f}",
                "Numbers and names kept": share(f in r.text for r, p in pairs for f in set(FACTS.findall(p))),
            } | bench.cells(own, controls[first::2])
    return table


def _parses(text: str) -> bool:
    try:
        return isinstance(json.loads(text.strip().removeprefix("```json").strip("`")), dict)
    except ValueError:
        return False


def json_objects(bench: Bench) -> Table:
    prompts, table = [row["prompt"] for row in bench.take(bench.written("json"))], {}
    free = bench.ask("json, no dial", prompts, max_tokens=160)
    table["no dial"] = {"Parses": share(_parses(each.text) for each in free)}
    for room, mode in (1.0, "search"), (1.0, "single-pass"), (0.75, "search"):
        title = f"cap at {room:.0%} of that, {mode}"
        controls = [{"token_count": (None, int(room * each.achieved["token_count"]))} for each in free]
        results = bench.ask(f"json, {title}", prompts, controls, decoding=mode)
        table[title] = {
            "Parses": share(_parses(each.text) for each in results),
            "Of those that parse with no dial": share(
                _parses(each.text) for each, own in zip(results, free, strict=True) if _parses(own.text)
            ),
            "Broken, yet `complete`": share(each.complete and not _parses(each.text) for each in results),
        }
    return table


def lists(bench: Bench) -> Table:
    prompts = [row["prompt"] for row in bench.take(bench.written("lists"))]
    sizes = in_turn(range(3, 11), prompts)
    controls = [{"list_item_count": size} for size in sizes]
    both = [{"list_item_count": size, WORDS: 15 * size} for size in sizes]
    told = [
        f"{prompt} Answer with a list of exactly {n} items." for prompt, n in zip(prompts, sizes, strict=True)
    ]
    return {
        "dial": bench.cells(bench.ask("lists", prompts, controls), controls),
        "with 15 words an item": bench.cells(bench.ask("lists, with a length", prompts, both), both),
        "prompted": bench.cells(bench.ask("lists, prompted", told, max_tokens=600), controls),
    }


def lifebench(bench: Bench) -> Table:
    """Each task is asked once. The three kinds of target and the four lengths take turns."""
    if bench.arguments.tuning:
        raise SystemExit("LIFEBench is for evaluation only.")
    rows, table = [row for row in lines(bench.arguments.lifebench) if len(row["task"]) < 3000], {}
    asked = in_turn([(kind, size) for size in (16, 64, 256, 1024) for kind in KINDS], rows)
    prompts = [
        row["task"]
        .replace("{word_count_type}", KINDS[kind][0] if row["lang"] == "cn" else kind)
        .replace("{word_count}", str(size))
        for row, (kind, size) in zip(rows, asked, strict=True)
    ]
    controls = [{WORDS: KINDS[kind][1].format(size)} for kind, size in asked]
    for title, request in {"dial": (prompts, controls), "prompted": (prompts,)}.items():
        results = bench.ask(f"lifebench, {title}", *request, max_tokens=None if title == "dial" else 1600)
        for first, kind in enumerate(KINDS):
            table[f"{kind}, {title}"] = bench.cells(results[first::3], controls[first::3])
    return table


def languages(bench: Bench) -> Table:
    rows, table = bench.take(bench.written("languages"), 42), {}
    prompts = [row["prompt"] for row in rows]
    controls = [{WORDS: size} for size in in_turn((20, 40, 60, 100), rows)]
    told = [f"Respond in exactly {c[WORDS]} words. {p}" for c, p in zip(controls, prompts, strict=True)]
    for title, asked in {"dial": (prompts, controls), "no dial": (prompts,), "prompted": (told,)}.items():
        results = bench.ask(f"languages, {title}", *asked, max_tokens=None if title == "dial" else 240)
        pairs = zip(results, rows, strict=True)
        same = share(langdetect.detect(r.text).startswith(row["language"]) for r, row in pairs)
        table[title] = bench.cells(results, controls) | {
            "Judged complete": "",
            "In the question's language": same,
        }
    return table


def long(bench: Bench) -> Table:
    prompt, table = "Write a thorough history of medicine, from the first healers to gene therapy.", {}
    for title, controls in {"no dial": {}, "4,000 words": {WORDS: 4000}}.items():
        begun = time.perf_counter()
        [result] = bench.ask(f"long, {title}", [prompt], [controls])
        each = 1000 * (time.perf_counter() - begun) / result.tokens_kept
        table[title] = {"Words": str(result.achieved[WORDS]), "ms a kept token": f"{each:.1f}"}
        table[title] |= bench.cells([result], [controls])
    # A step slows as the cache grows, with or without a dial. This is the long answer's average context.
    stream = bench.model.stream(f"Summarise this.\n\n{result.text[: len(result.text) // 2]}", max_tokens=100)
    times = [time.perf_counter() for _ in stream]
    each = 1000 * (times[-1] - times[0]) / (stream.result.tokens_kept - 1)
    table["no dial, after half of that text"] = {"ms a kept token": f"{each:.1f}"}
    return table


JOBS = {
    job.__name__: job
    for job in (caps, short, summaries, rewrites, json_objects, lists, lifebench, languages, long)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--dolly", required=True)
    parser.add_argument("--lifebench", required=True)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--tuning", type=int, metavar="PROMPTS")
    parser.add_argument("--dtype")
    parser.add_argument("--output", type=Path, default=Path("runs/job_samples"))
    arguments = parser.parse_args()
    print(hardware())
    bench = Bench(
        ControlledModel.from_pretrained(arguments.checkpoints, dtype=arguments.dtype, batch_size=64),
        arguments,
    )
    for name in arguments.only:
        print_table(name, JOBS[name](bench))


if __name__ == "__main__":
    main()
