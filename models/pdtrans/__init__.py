"""PDTrans: a Transformer and a conditional VAE that forecast a trend, a season and a sigma."""
