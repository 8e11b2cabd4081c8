"""MQTT input and output. No other package imports Paho."""
