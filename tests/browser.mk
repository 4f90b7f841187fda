.PHONY: test-browser

# The web page in headless Chromium, which must be on PATH.
test-browser: .venv/.dev build
	$(INSTALL) playwright
	$(BIN)/pytest tests/browser $(ARGS)
