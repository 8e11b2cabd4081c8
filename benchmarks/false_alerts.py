"""False alerts in 50 million readings: `python -m benchmarks.false_alerts`. It takes minutes."""

from .alerts import measure_false_alerts

if __name__ == "__main__":
    measure_false_alerts(50_000_000, peers={})
