# For gke.sh. From the checkout: docker build --file launch/Dockerfile --tag IMAGE .
FROM python:3.12-slim
WORKDIR /stepwiser
COPY . .
RUN bash launch/host.sh install tpu
