from benchmarks import pool_simulated


def test_simulated_jobs_finish_sooner_in_a_pool_and_idle_less(monkeypatch):
    monkeypatch.setattr(pool_simulated, "STEPS", 2)
    figures = pool_simulated.compare(jobs=2, devices=8)
    assert 1.5 < figures["gain"] <= 2 and figures["idle"] < figures["idle_in_turn"]
