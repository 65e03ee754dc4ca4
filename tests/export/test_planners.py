"""An export plans in other processes where there are cores to spare, and writes the same files."""

from normgen import pipeline
from normgen.cli import main
from normgen.runtime import planners


def test_the_files_do_not_depend_on_who_plans(tmp_path, monkeypatch):
    planned_here, build = [], pipeline.build
    monkeypatch.setattr(pipeline, "build", lambda *arguments: planned_here.append(1) or build(*arguments))

    def export(cores):
        planned_here.clear()
        monkeypatch.setattr(planners, "usable_cores", lambda: cores)
        folder = tmp_path / str(cores)
        assert main(["export", "std", "--op", "rms_norm", "--op", "embedding", "-o", str(folder)]) == 0
        files = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return files, len(planned_here)

    (alone, all_plans), (together, own_plans) = export(1), export(4)
    assert together == alone
    assert own_plans < all_plans / 2
