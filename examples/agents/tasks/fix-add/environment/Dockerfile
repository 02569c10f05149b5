FROM buildpack-deps:bookworm
WORKDIR /app
COPY sums.py .
