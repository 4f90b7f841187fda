.PHONY: test-browser

# The web page in headless Chromium and Firefox, which must be on PATH. SCREENSHOTS=FOLDER keeps a picture of each state.
test-browser: .venv/.dev build $(NPM_TOOLS)
	$(INSTALL) playwright
	$(BIN)/pytest tests/browser $(ARGS)
