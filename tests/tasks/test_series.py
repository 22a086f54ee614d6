"""Series: their files, forecasts, simulation, adaptation and classes."""

import json
import math
from datetime import datetime, timedelta

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures.engines import PRECISIONS, load_twice, run_until_idle
from fixtures.environment import ON_CUDA
from fixtures.models import FORECASTERS, SERIES_MODELS, make_forecaster
from fixtures.processes import recurra
from fixtures.series import measurements
from recurra.api.config import StreamConfig
from recurra.catalog.local import LIMITS, Local, predict_all
from recurra.client import FLUSH, Client, Tensors, errors
from recurra.engine import checkpointing
from recurra.engine.engine import Engine
from recurra.series.scaling import Scaling
from recurra.store.store import Store
from recurra.tasks.forecast import data, training
from recurra.tasks.forecast.recipe import ForecastRecipe

NAN = math.nan
DAYS = [datetime(2021, 3, 11, 6) + timedelta(days) for days in range(4)]
ROWS = [(1234.5, 1.0), (-2.0, 0.25), (3.0, 0.125), (4.0, 8.0)]


def columns_and_rows(series):
    return series.targets, series.inputs, list(map(tuple, series.rows.tolist()))


def table(
    date="%Y-%m-%d %H:%M",
    separator=",",
    number="{}".format,
    header="date,load,temp",
    order=range(4),
):
    lines = [separator.join([DAYS[n].strftime(date), *map(number, ROWS[n])]) for n in order]
    return "\n".join([header.replace(",", separator), *lines, ""])


def european(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


@pytest.fixture
def read(tmp_path):
    def reader(text, **recipe):
        (tmp_path / "file").write_bytes(text.encode())
        return data.read_examples(str(tmp_path / "file"), ForecastRecipe(**recipe), training=True)

    return reader


@pytest.mark.parametrize(
    "text",
    [
        table(),
        "\ufeffLoads, 2021\r\n\r\n" + table().replace("\n", ",\r\n,,\r\n"),
        "sep=;\n" + table("%d.%m.%Y", ";", european),
        table("%m/%d/%y %I:%M %p", "\t", "{:,}".format),
        table('"%b %d, %Y"', number=lambda value: f'"{european(value)}"', header="when,load,temp"),
        table("%Y%m%d", "|"),
        table("%Y-%m-%dT%H:%M:%S+02:00", order=[3, 2, 1, 0]),
        table("%j", header="Time,load,temp", order=[1, 0, 3, 2]),
        table("note", header="remark,load,temp"),
        "".join(
            json.dumps({"ds": str(d), "load": a, "temp": b}) + "\n"
            for d, (a, b) in zip(DAYS, ROWS, strict=True)
        ),
    ],
)
def test_files_as_people_save_them(read, text):
    assert [columns_and_rows(one) for one in read(text)] == [(["load", "temp"], [], ROWS)]


def test_gaps_several_series_and_chosen_columns(read):
    (series,) = read(table(order=[0, 1, 3]).replace("0.25", "N/A").replace("4.0", "inf"))
    np.testing.assert_equal(series.rows, [ROWS[0], (-2, NAN), (NAN, NAN), (NAN, 8)])
    text = "series,time,y,x\nb,2,1,5\na,1,2,6\nb,1,3,7\n"
    assert [columns_and_rows(one) for one in read(text, input_columns="Y")] == [
        (["x"], ["y"], [(7, 3), (5, 1)]),
        (["x"], ["y"], [(6, 2)]),
    ]
    months = "month,y\n" + "".join(f"2021-{n:02},{n}\n" for n in (1, 2, 3, 4, 6))
    np.testing.assert_equal(read(months)[0].rows, [(1,), (2,), (3,), (4,), (NAN,), (6,)])
    assert columns_and_rows(read("1\n2\n")[0]) == (["1"], [], [(1,), (2,)])


@pytest.mark.parametrize(
    "text, recipe, message",
    [
        (
            "date,y\n01/02/2021,1\n01/03/2021,2\n",
            {},
            "file:2: column date: '01/02/2021' may have its day",
        ),
        ("date;y\n1;1,234\n2;5,678\n", {}, "file:2: column y: '1,234' may have a decimal comma"),
        (table(order=[0, 1, 1]), {}, "file:4: column date has the time of line 3 again"),
        (table(order=[0, 1, 3]), {"gaps": "refuse"}, "file:4: column date skips 1 steps"),
        (table().replace("0.25", ""), {"gaps": "refuse"}, "file:3: column temp has no value"),
        (table().replace("0.25", "warm"), {}, "file:3: column temp: 'warm' is not a number"),
        (table().replace("2021-03-12", "soon"), {}, "file:3: column date: .* is not a time"),
        (
            table().replace("2021-03-14", "2921-03-14"),
            {},
            "file:5: column date skips .* mostly gaps",
        ),
        (
            table(),
            {"target_columns": "heat"},
            "no column 'heat'; its columns are: date, load, temp",
        ),
        ("a,b\nx,y\n", {}, "no rows of numbers"),
        ("series,1\ne999,label,a\n1,0,x,1\n1,1,\0,2\n", {}, "no rows of numbers"),
        (f"date,y\n2020-01-01 11:{'9' * 80},1\n2020-01-02,2", {}, "file:2: .* is not a time"),
        ("date,y\n2020-03-08 01:00 EST,1\n2020-03-08 03:00 EDT,2", {}, "names two time zones"),
    ],
)
def test_a_fault_is_named_by_row_and_column(read, text, recipe, message):
    with pytest.raises(errors.BadInput, match=message):
        read(text, **recipe)


def test_an_option_settles_what_is_ambiguous(read):
    text = "date;y\n01/02/2021;1,234\n02/01/2021;5,678\n"
    assert read(text, dates="mdy", decimal="comma")[0].rows.tolist() == [[1.234], [5.678]]
    assert read(text, dates="dmy", decimal="point")[0].rows.tolist() == [[5678], [1234]]


def test_splits_go_by_time_and_scaling_sees_the_training_part_alone(read):
    every = read("y\n" + "".join(f"{n}\n" for n in range(100)), split="0.5,0.2,0.3")
    recipe, (train,), (dev,) = training.fit_preprocessing(
        every[0].recipe, *data.hold_out(every, None, every[0].recipe)
    )
    assert (len(train.rows), dev.first, len(dev.rows), recipe.fitted.mean) == (50, 50, 70, [24.5])


def gappy(count, seed):
    rows = np.array([*measurements(count, seed)]).reshape(count, 3)
    gaps = np.random.default_rng(seed).choice([0, NAN, np.inf], rows.shape, p=[0.8, 0.1, 0.1])
    return rows + gaps


@pytest.mark.skipif(ON_CUDA, reason="its sums are ordered by the batch's shape")
@pytest.mark.parametrize("form", PRECISIONS)
@pytest.mark.parametrize("name", SERIES_MODELS)
def test_any_chunking_batching_and_checkpoints_give_predicts_result(store, name, form):
    if form == "int8" and name in (
        "forecaster-delay",
        "forecaster-narx",
        "forecaster-linear",
        "forecaster-adapt",
        "forecaster-window",
    ):
        pytest.skip("it has no product that can be int8")
    replicas = load_twice(store, name, form)

    @given(counts=st.lists(st.integers(0, 45), min_size=1, max_size=5), data=st.data())
    def check(counts, data):
        wholes, engine, results = (
            [gappy(n, n) for n in counts],
            Engine(LIMITS),
            [[] for _ in counts],
        )
        call = engine.start_call()
        streams = [engine.open(call, n, replicas[0], StreamConfig()) for n in range(len(counts))]
        cuts = [sorted(data.draw(st.lists(st.integers(0, n), max_size=5))) for n in counts]
        scripts = [
            [*(Tensors.of({"values": part}) for part in np.split(one, at)), FLUSH] * 2
            for one, at in zip(wholes, cuts, strict=True)
        ]
        for n in data.draw(
            st.permutations([n for n, script in enumerate(scripts) for _ in script])
        ):
            engine.feed(streams[n], scripts[n].pop(0))
            if data.draw(st.integers(0, 3)) == 0:
                run_until_idle(engine, call, results)
                saved = checkpointing.save([streams[n]])[0].data
                engine.drop(streams[n])
                streams[n] = engine.resume(
                    call, n, replicas[n % 2], StreamConfig(), saved, len(results[n])
                )
        run_until_idle(engine, call, results)
        engine.end_call(call)
        for got, one in zip(results, wholes, strict=True):
            wanted = predict_all(Engine(LIMITS), replicas[0], [{"values": one}])[0].items
            assert [item[:2] for item in got] == [item[:2] for item in wanted * 2]

    check()


def stacked(items, name):
    return np.array([one.arrays()[name] for one in items])


@pytest.mark.parametrize("name", FORECASTERS)
def test_what_is_served_is_what_training_computes_gaps_and_all(store, trainables, name):
    local, trainable, rows = Local(store.root, int8=False), trainables[name], gappy(40, 1)
    fitted, network = trainable._recipe.fitted, trainable._served
    x, count = (
        torch.tensor(Scaling(fitted.columns, fitted.mean, fitted.scale).scaled(rows)),
        len(fitted.targets),
    )
    state, estimates = torch.zeros(1, sum(network.sizes)), []
    for part in x[:, None].split(1 if name == "forecaster-adapt" else 40):
        answer, state = network(part, state)
        estimates.append(answer.estimate[:, 0].detach().numpy())
    items = local.predict(name, {"values": rows}).items
    forecast, low, high = (
        stacked(items, key).reshape(40, -1, count) for key in ("forecast", "low", "high")
    )
    scaled = (forecast - fitted.mean[:count]) / fitted.scale[:count]
    np.testing.assert_allclose(scaled, np.concatenate(estimates), atol=1e-3, rtol=1e-3)
    assert (low < forecast).all() and (forecast < high).all()
    assert local.predict(name, {"history": rows[:30], "values": rows[30:]}).items == items[29:]
    lag = int(not trainable._recipe.simulate)
    seen, expected = rows[lag:, :count], [one[: 40 - lag, 0] for one in (forecast, low, high)]
    misses = np.fmax(*((seen - expected[0]) / (edge - expected[0]) for edge in expected[1:]))
    wanted = np.where(np.isfinite(seen), misses, 0).max(1)
    np.testing.assert_allclose(
        stacked(items, "surprise")[5:], wanted[5 - lag :], atol=1e-3, rtol=1e-3
    )


def test_a_window_in_training_is_the_window_that_is_served(store, trainables):
    trainable, rows = trainables["forecaster-window"], np.array([*measurements(20)])
    fitted, at = trainable._recipe.fitted, torch.arange(20)
    held = torch.tensor((rows - fitted.mean) / fitted.scale).float()
    wanted = (
        trainable._from_windows(held, at, at * 0, torch.device("cpu")).estimate[0].detach().numpy()
    )
    got = stacked(
        Local(store.root, int8=False).predict("forecaster-window", {"values": rows}).items,
        "forecast",
    )
    np.testing.assert_allclose((got - fitted.mean) / fitted.scale, wanted, atol=1e-4)


def test_a_bad_row_fails_its_own_stream(server, tmp_path):
    with Client(server.address) as client:
        for rows, message in [
            ({"values": np.zeros(2)}, r"shape \[rows, 3\], for a, b, u"),
            ({"values": np.zeros(3, int)}, "float32 or float64"),
            ({"rows": np.zeros(3)}, "`values`, `history` or both"),
            ({"values": np.array([1e300, 0, 0])}, "column a is 1e\\+09 deviations"),
        ]:
            good, bad = client.open("forecaster-linear"), client.open("forecaster-linear")
            with client._lock:
                good.send({"values": np.zeros(3)})
                bad.send(rows)
            with pytest.raises(errors.BadInput, match=message):
                bad.receive()
            assert (
                good.receive().final
                == client.predict("forecaster-linear", {"values": np.zeros(3)}).items
            )
    Store(tmp_path).publish("m", make_forecaster(cell="linear", gaps="refuse", horizon=60)[1])
    with pytest.raises(errors.BadInput, match="column b is NaN or infinite"):
        Local(tmp_path).predict("m", {"values": np.array([0, NAN, 0])})
    with pytest.raises(errors.TooLarge, match="send them as `history`"):
        Local(tmp_path).predict("m", {"values": np.zeros((30_000, 3))})


def test_a_diverging_adaptation_is_undone_and_flagged(tmp_path):
    Store(tmp_path).publish(
        "m", make_forecaster(cell="rnn", hidden=5, adapt=True, adapt_rate=100)[1]
    )
    items = Local(tmp_path).predict("m", {"values": np.array([*measurements(200)])}).items
    assert 0 < stacked(items, "reset").sum() < 200 and np.isfinite(stacked(items, "forecast")).all()


def write_rows(path, rows):
    path.write_text("a,b,u\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def test_rtrl_trains_a_model_that_then_adapts_to_a_new_regime(tmp_path):
    store, file = (
        ("--models", tmp_path / "models"),
        write_rows(tmp_path / "rows.csv", measurements(1500)),
    )
    sets = (
        "target_columns=a",
        "input_columns=u",
        "method=rtrl",
        "epochs=5",
        "bptt=8",
        "learning_rate=0.02",
    )
    recurra(
        "train",
        "forecast",
        "--recipe",
        "adapt",
        "--train",
        file,
        "--name",
        "m",
        *(f"--set={one}" for one in sets),
        *store,
    )
    report = json.loads(
        recurra("eval", "m", file, "--json", "--plot", tmp_path / "plot.svg", *store).stdout
    )
    assert report["mse"] < report["repeat_last_mse"] / 5 and 70 < report["coverage"] < 99
    assert (
        report["rmse"] > 10 * math.sqrt(report["mse"])
        and "observed" in (tmp_path / "plot.svg").read_text()
    )
    rows = np.array([*measurements(4000, 1)])[:, ::2] * [1, -1]  # the input now works the other way
    errors = (
        stacked(Local(store[1]).predict("m", {"values": rows}).items, "forecast")[:-1, 0, 0]
        - rows[1:, 0]
    ) ** 2
    assert errors[-500:].mean() < errors[:20].mean() / 5

    (last,) = recurra("predict", "m", file, "--json", *store).stdout.splitlines()
    piped = recurra("stream", "m", *store, stdin=file.read_text()).stdout.splitlines()
    assert len(piped) == 1500 and json.loads(piped[-1])["values"] == json.loads(last)["values"]
    (norms,) = json.loads(
        recurra("gradients", "m", file, "--json", "--plot", tmp_path / "g.png", *store).stdout
    ).values()
    assert norms[0] > norms[-1] > 0 and (tmp_path / "g.png").stat().st_size


def test_series_are_classified_from_the_command_line(tmp_path):
    rng, store = np.random.default_rng(0), ("--models", tmp_path / "models")
    lines = [
        f"s{n},{'slow' if n % 2 else 'fast'},{math.sin(step / (1 + 3 * (n % 2)) + n) + rng.normal(0, 0.1)}\n"
        for n in range(60)
        for step in range(20)
    ]
    (file := tmp_path / "rows.csv").write_text("sequence,activity,x\n" + "".join(lines))
    recurra(
        "train",
        "classify_series",
        "--train",
        file,
        "--name",
        "m",
        "--set=keep_best=false",
        "--set=hidden=16",
        *store,
    )
    assert json.loads(recurra("eval", "m", file, "--json", *store).stdout)["accuracy"] > 95
    streamed = map(json.loads, recurra("stream", "m", file, *store).stdout.splitlines())
    assert [one["label"] for one in streamed if one["final"]][:2] == ["fast", "slow"]
