.PHONY: test-s3

# The prompt store before a real S3 server on loopback. It needs micromamba.
test-s3: .venv/.dev build build/s3/bin/weed
	$(BIN)/pytest tests/s3 $(ARGS)

build/s3/bin/weed:
	rm -rf build/s3
	micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$(CURDIR)/build/s3" seaweedfs
