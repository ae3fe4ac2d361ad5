FROM python:3.13-slim
RUN pip install --no-cache-dir gunicorn 'psycopg[binary]'
COPY api.py .
USER nobody
CMD ["gunicorn", "--bind=0.0.0.0:8000", "--threads=4", "--preload", "api:app"]
