FROM localhost/test
WORKDIR /app
COPY . /tests/
