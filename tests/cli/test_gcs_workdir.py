import pytest

from iwml_jax import cli
from tests.support.bucket import serve_bucket
from tests.support.runs import FLAGS, run_tiny, write_feature_files


def test_run_stops_resumes_and_predicts_in_a_bucket(monkeypatch, tmp_path, capsys):
    def interrupt(event):
        if event.step == 30:
            raise KeyboardInterrupt

    write_feature_files(tmp_path)
    directory = "gs://bucket/runs/out"
    data = " ".join(f"--{name} gs://bucket/{name}.npz" for name in ("source", "target", "test"))
    train = f"train {data} {FLAGS} --methods protonet --workdir {directory}".split()
    with serve_bucket(monkeypatch, tmp_path) as bucket:
        for path in tmp_path.glob("*.npz"):
            bucket.put(path.name, path.read_bytes())

        def list_steps():
            return {name.split("/")[4] for name in bucket.contents if "learner0" in name}

        with pytest.raises(KeyboardInterrupt):
            run_tiny(output_directory=directory, callbacks=[interrupt])
        assert list_steps() == {"10", "20"}
        cli.main(train)
        assert f"{directory}/report.html" in capsys.readouterr().out
        assert list_steps() == {"30", "40"}
        with pytest.raises(SystemExit, match=f"{directory}/settings.json .* --steps was 40"):
            cli.main([*train, "--steps", "41"])
        test = "gs://bucket/test.npz"
        cli.main(f"predict --model {directory} --support {test} --query {test}".split())
        assert f"\n{test}[0],class00," in capsys.readouterr().out
