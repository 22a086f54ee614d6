# Served as JSON at /v1/openapi.json. tests/inference/test_http_api.py holds it true.
openapi: 3.1.0
info:
  title: Recurra
  version: "1"
  description: >-
    Runs recurrent models. Later releases may add fields to any response.
security: [{}, {token: []}]

paths:
  /v1/health:
    get:
      operationId: health
      summary: Say whether the server takes new work
      security: []
      responses:
        "200":
          description: It does.
          content:
            application/json:
              schema: {type: object, required: [status], properties: {status: {const: serving}}}
        default: &error {$ref: "#/components/responses/Error"}

  /v1/openapi.json:
    get:
      operationId: openapi
      summary: Get this document
      security: []
      responses:
        "200": {description: The document., content: {application/json: {schema: {type: object}}}}
        default: *error

  /v1/models:
    get:
      operationId: listModels
      summary: List the live version of each model
      parameters:
        - {name: every_version, in: query, description: List the other versions too., schema: &boolean {type: boolean}}
      responses:
        "200":
          description: The models.
          content:
            application/json:
              schema:
                type: object
                required: [models]
                properties:
                  models: {type: array, items: {$ref: "#/components/schemas/Model"}}
        default: *error

  /v1/models/{name}:
    get:
      operationId: getModel
      summary: Load a model and describe it
      parameters:
        - &name {name: name, in: path, required: true, description: NAME or NAME@VERSION., schema: &string {type: string}}
      responses:
        "200":
          description: The model.
          content: {application/json: {schema: {$ref: "#/components/schemas/Model"}}}
        default: *error

  /v1/models/{name}/predict:
    post:
      operationId: predict
      summary: Answer whole inputs
      parameters:
        - *name
        - name: decoding
          in: query
          description: Each setting is a parameter of its own. A list's is repeated for each entry.
          style: form
          explode: true
          schema: &decoding {$ref: "#/components/schemas/Decoding"}
        - {name: time_column, in: query, description: Of a table., schema: *string}
        - {name: series_column, in: query, description: Of a table., schema: *string}
        - {name: dates, in: query, description: Of a table., schema: {enum: [auto, dmy, mdy]}}
        - {name: decimal, in: query, description: Of a table., schema: {enum: [auto, point, comma]}}
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: "#/components/schemas/PredictRequest"}}
          text/plain: {schema: *string}
          text/csv: {schema: *string}
          text/tab-separated-values: {schema: *string}
          audio/*: {}
          image/*: {}
          application/octet-stream: {}
      responses:
        "200":
          description: A result for each input, in order.
          content:
            application/json:
              schema:
                type: object
                required: [model, results]
                properties:
                  model: &reference {type: string, description: The NAME@VERSION that answered.}
                  results: &results {type: array, items: {$ref: "#/components/schemas/Result"}}
        default: *error

  /v1/models/{name}/step:
    post:
      operationId: step
      summary: Advance a state that the caller keeps, by one chunk
      parameters: [*name]
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: "#/components/schemas/StepRequest"}}
      responses:
        "200":
          description: One result, with this step's finals, and the next state.
          content:
            application/json:
              schema:
                type: object
                required: [model, results, state]
                properties:
                  model: *reference
                  results: *results
                  state: {type: [string, "null"], description: It is null after close.}
        default: *error

  /v1/models/{name}/stream:
    get:
      operationId: stream
      summary: Open a WebSocket that carries one live stream
      description: >-
        docs/websocket.md describes the frames. A browser gives its token by offering the subprotocols
        `recurra` and `bearer.TOKEN`, with the token in base64url.
      parameters: [*name]
      responses:
        "101": {description: The socket is open.}
        default: *error

  /v1/client.js:
    get:
      operationId: javascriptClient
      summary: Get the JavaScript client, as an ES module
      security: []
      responses:
        "200": {description: The module., content: {text/javascript: {}}}
        default: *error

  /v1/audio/transcriptions:
    post:
      operationId: transcribe
      summary: Transcribe a recording, as OpenAI's clients ask
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              required: [file, model]
              properties:
                file: {type: string, format: binary, description: "A WAV, FLAC, Ogg or MP3 file."}
                model: *string
                response_format: {enum: [json, text, srt, vtt, verbose_json], default: json}
                timestamp_granularities[]: {type: array, items: {enum: [word, segment]}}
                stream: {const: false}
                language: &hint {type: string, description: It does not change the transcript.}
                prompt: *hint
                temperature: {<<: *hint, type: number}
                beam: &integer {type: integer}
                phrases[]: &strings {type: array, items: *string}
                boost: &number {type: number}
                vocabulary[]: *strings
      responses:
        "200":
          description: The transcript, in the format that was asked for.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Transcription"}}
            text/plain: {schema: *string}
            text/vtt: {schema: *string}
        default: *error

  /v2:
    get:
      operationId: serverMetadata
      summary: "Open Inference: describe the server"
      responses:
        "200":
          description: The server.
          content:
            application/json:
              schema:
                type: object
                required: [name, version, extensions]
                properties: {name: *string, version: *string, extensions: *strings}
        default: &plain-error {$ref: "#/components/responses/OpenInferenceError"}

  /v2/health/live:
    get:
      operationId: serverLive
      summary: "Open Inference: say that the server runs"
      security: []
      responses: &flag
        "200": {$ref: "#/components/responses/Flag"}
        "400": {$ref: "#/components/responses/Flag"}
        default: *plain-error

  /v2/health/ready:
    get:
      operationId: serverReady
      summary: "Open Inference: say whether the server takes new work"
      security: []
      responses: *flag

  /v2/repository/index:
    post:
      operationId: repositoryIndex
      summary: "Open Inference: list the models"
      responses:
        "200":
          description: The models.
          content:
            application/json:
              schema:
                type: array
                items:
                  type: object
                  required: [name, version, state, reason]
                  properties: {name: *string, version: *string, state: {enum: [READY, UNAVAILABLE]}, reason: *string}
        default: *plain-error

  /v2/models/{name}:
    parameters: [*name]
    get: &model-metadata
      operationId: modelMetadata
      summary: "Open Inference: describe a model's tensors"
      responses:
        "200":
          description: The model.
          content:
            application/json:
              schema:
                type: object
                required: [name, versions, platform, inputs, outputs]
                properties:
                  name: *string
                  versions: *strings
                  platform: *string
                  inputs: &tensors {type: array, items: {$ref: "#/components/schemas/Tensor"}}
                  outputs: *tensors
        default: *plain-error

  /v2/models/{name}/ready:
    parameters: [*name]
    get: &model-ready
      operationId: modelReady
      summary: "Open Inference: say whether a model can answer"
      responses: *flag

  /v2/models/{name}/config:
    parameters: [*name]
    get: &model-config
      operationId: modelConfig
      summary: "Open Inference: describe a model as Triton's configuration does"
      responses:
        "200":
          description: The configuration.
          content:
            application/json:
              schema:
                type: object
                required: [name, platform, max_batch_size, input, output]
                properties:
                  name: *string
                  platform: *string
                  max_batch_size: *integer
                  input: &ports
                    type: array
                    items:
                      type: object
                      properties: {name: *string, data_type: *string, dims: &integers {type: array, items: *integer}}
                  output: *ports
                  sequence_batching: &object {type: object}
        default: *plain-error

  /v2/models/{name}/infer:
    parameters: [*name]
    post: &infer
      operationId: infer
      summary: "Open Inference: run a model that carries no state between requests"
      parameters:
        - name: Inference-Header-Content-Length
          in: header
          description: The size of the JSON, if the tensors' bytes follow it.
          schema: *integer
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [inputs]
              properties:
                id: *string
                parameters: *object
                inputs: *tensors
                outputs:
                  type: array
                  items: {type: object, required: [name], properties: {name: *string, parameters: *object}}
          application/octet-stream: {}
      responses:
        "200":
          description: The outputs. Binary ones follow the JSON, as in a request.
          content:
            application/json:
              schema:
                type: object
                required: [model_name, model_version, id, outputs]
                properties: {model_name: *string, model_version: *string, id: *string, outputs: *tensors}
            application/octet-stream: {}
        default: *plain-error

  /v2/models/{name}/versions/{version}:
    parameters: &versioned [*name, {name: version, in: path, required: true, schema: *string}]
    get: {<<: *model-metadata, operationId: versionMetadata}
  /v2/models/{name}/versions/{version}/ready:
    parameters: *versioned
    get: {<<: *model-ready, operationId: versionReady}
  /v2/models/{name}/versions/{version}/config:
    parameters: *versioned
    get: {<<: *model-config, operationId: versionConfig}
  /v2/models/{name}/versions/{version}/infer:
    parameters: *versioned
    post: {<<: *infer, operationId: versionInfer}

components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: "The server's RECURRA_INFERENCE_TOKEN, if it has one."}

  responses:
    Error:
      description: The request failed.
      content:
        application/json:
          schema: {type: object, required: [error], properties: {error: {$ref: "#/components/schemas/Error"}}}
    OpenInferenceError:
      description: The request failed.
      content:
        application/json:
          schema: {type: object, required: [error], properties: {error: *string}}
    Flag:
      description: The answer, which is true if the status is 200.
      content:
        application/json:
          schema: {type: object, properties: {name: *string, live: *boolean, ready: *boolean}}

  schemas:
    Error:
      type: object
      required: [code, message]
      properties:
        code:
          enum: [BadInput, Unauthenticated, Forbidden, UnknownModel, UnknownRoute, WrongMethod, StreamExpired,
                 DamagedModel, VersionGone, TooLarge, UnsupportedType, ServerFull, InternalError, Unavailable, TimedOut]
        message: *string
        index: {type: integer, description: "Which input the error is about, from 0."}

    Model:
      type: object
      required: [name, version, task, input_kind, result_kind]
      properties:
        name: *string
        version: *integer
        live: {type: boolean, description: "In a list, whether the name alone stands for this version."}
        task: *string
        scores: {type: object, additionalProperties: &score {type: [number, "null"]}}
        recipe: *object
        credit: *string
        license: *string
        device: &once-loaded {type: string, description: Empty until the model is loaded.}
        precision: *once-loaded
        labels: *strings
        problem: {type: string, description: "Why the model cannot be served, if it cannot."}
        input_kind: {type: string, examples: [text, prompt, document, audio, image, tensors]}
        result_kind: {type: string, examples: [tokens, passages, utterances, verdicts, tensors]}
        tensor_inputs: {type: object, description: Each input's dtype., additionalProperties: *string}
        metric: {type: string, description: The score that the model is judged by.}
        description: *string
        usage:
          type: object
          description: What a front end needs to present the model.
          properties:
            summary: *string
            limits: *strings
            example: *string
            columns: *strings
            targets: *strings
            coverage: *number

    Decoding:
      type: object
      description: Settings for search and sampling. A model refuses those that it does not use.
      additionalProperties: false
      properties:
        beam: *integer
        alternatives: *integer
        max_tokens: *integer
        phrases: *strings
        boost: *number
        vocabulary: *strings
        temperature: *number
        top_k: *integer
        top_p: *number
        stop: *strings
        seed: *integer
        score_only: *boolean

    Input:
      type: object
      description: One of text, words, values, audio and image.
      additionalProperties: false
      properties: &input
        text: *string
        words: *strings
        values:
          type: [array, object]
          description: Nested lists by input name. Lists alone are the first input. In a time series, null is a gap.
        audio: &base64 {type: string, contentEncoding: base64}
        format:
          type: object
          description: With it, audio is raw samples and not a file.
          required: [rate]
          additionalProperties: false
          properties: {rate: *integer, encoding: {enum: [pcm16, float32, mulaw, alaw]}, channels: *integer}
        image: *base64

    PredictRequest:
      type: object
      description: One input's own keys, or several inputs under inputs.
      additionalProperties: false
      properties:
        <<: *input
        inputs: {type: array, items: {anyOf: [*string, {$ref: "#/components/schemas/Input"}]}}
        decoding: *decoding

    StepRequest:
      type: object
      description: At most one chunk. Audio is raw samples, whose format the first step gives.
      additionalProperties: false
      properties:
        <<: *input
        state: {type: [string, "null"], description: "From the last step. Without one, it begins."}
        flush: *boolean
        close: *boolean
        decoding: *decoding

    Result:
      description: The model's result_kind says which.
      anyOf:
        - {$ref: "#/components/schemas/TokensResult"}
        - {$ref: "#/components/schemas/PassagesResult"}
        - {$ref: "#/components/schemas/UtterancesResult"}
        - {$ref: "#/components/schemas/VerdictsResult"}
        - {$ref: "#/components/schemas/TensorsResult"}

    Token:
      type: object
      required: [text, start, end, label, score, boundary]
      properties:
        <<: &span
          text: *string
          start: {type: integer, description: In code points from the start of the input.}
          end: *integer
          label: *string
          score: *score
        boundary: &boundary {enum: [none, sentence, forced]}

    TokensResult:
      type: object
      required: [tokens]
      properties:
        tokens: &tokens {type: array, items: {$ref: "#/components/schemas/Token"}}
        spans: {type: array, items: {type: object, properties: *span}}

    PassagesResult:
      type: object
      description: It has passages for written text, and tokens for scored text.
      required: [text, score]
      properties:
        text: *string
        score: *score
        tokens: *tokens
        passages:
          type: array
          items:
            type: object
            properties:
              text: *string
              start: *integer
              end: *integer
              boundary: *boundary
              done: *boolean
              score: *score
              cut_short: *boolean
              alternatives: &alternatives
                type: array
                items: {type: object, properties: {text: *string, score: *score}}

    UtterancesResult:
      type: object
      required: [text, score, utterances]
      properties:
        text: *string
        score: *score
        utterances:
          type: array
          items:
            type: object
            properties:
              <<: &timed {text: *string, start_s: *number, end_s: *number, confidence: *number}
              forced: *boolean
              words: {type: array, items: {type: object, properties: *timed}}
              alternatives: *alternatives

    VerdictsResult:
      type: object
      required: [label, score, probabilities]
      properties:
        label: {type: [string, "null"]}
        score: *score
        probabilities: {type: object, additionalProperties: *number}
        tokens: *tokens

    TensorsResult:
      type: object
      required: [values]
      properties:
        values: {type: object, description: Each output's nested lists.}

    Transcription:
      type: object
      description: Only verbose_json has more than the text.
      required: [text]
      properties:
        text: *string
        task: {const: transcribe}
        language: *string
        duration: *number
        segments:
          type: array
          items:
            type: object
            properties:
              id: *integer
              start: *number
              end: *number
              text: *string
              avg_logprob: *number
              seek: *integer
              tokens: *integers
              temperature: *number
              compression_ratio: *number
              no_speech_prob: *number
        words:
          type: array
          items: {type: object, properties: {word: *string, start: *number, end: *number}}

    Tensor:
      type: object
      required: [name, datatype, shape]
      properties: {name: *string, datatype: *string, shape: *integers, parameters: *object, data: {type: array}}
