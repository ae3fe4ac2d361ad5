# pip install gunicorn
actors:
  web:
    command: [gunicorn, --workers=2, "--bind=127.0.0.1:{port}", "app:app"]
    ready: http
