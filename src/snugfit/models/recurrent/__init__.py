"""The recurrent families: AWD-LSTM, QRNN, character models and the BiLSTM-CRF tagger."""
