FROM localhost/test
WORKDIR /app
